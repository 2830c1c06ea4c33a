apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agentenv-system

resources:
  - namespace.yaml
  - node.yaml
  - gateway.yaml

images:
  # Set both to where the image is.
  - name: agentenv
    newName: agentenv
    newTag: latest

configMapGenerator:
  - name: agentenv
    envs: [settings.env]

secretGenerator:
  # It is not in the repository: see docs/install.md.
  - name: agentenv
    envs: [secrets.env]
