apiVersion: v1
kind: Namespace
metadata:
  name: agentenv-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
