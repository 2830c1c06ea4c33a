apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agentenv-node
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: agentenv-node}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: agentenv-node}
    spec:
      nodeSelector: {agentenv/node: "true"}
      # The kubelet never evicts such a pod, which would lose all its sandboxes with no drain.
      priorityClassName: system-node-critical
      # The label alone decides, also on machines that are set aside with a taint.
      tolerations:
        - {operator: Exists}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pod's own first process then reaps orphans.
      shareProcessNamespace: true
      # For the drain, and then for pausing and publishing what could not move.
      terminationGracePeriodSeconds: 1800
      containers:
        - name: node
          image: agentenv
          args: [serve]
          securityContext: {privileged: true}
          env:
            - {name: DOCKER_CONFIG, value: /etc/aenv/docker}
          envFrom:
            - configMapRef: {name: agentenv}
            - secretRef: {name: agentenv}
          ports:
            - {name: http, containerPort: 8000}
          # Sandboxes count as this container's. Raise these to the share that they should have.
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: home, mountPath: /var/lib/aenv}
            - {name: logins, mountPath: /etc/aenv/docker, readOnly: true}
          # The first start fetches a kernel and builds the base image.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          # Patient, since a restart costs the node's running sandboxes.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 30
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - E2B_API_URL=http://127.0.0.1:8000 E2B_API_KEY=$AENV_API_KEY exec aenv node drain
      volumes:
        - name: home
          hostPath: {path: /var/lib/aenv, type: DirectoryOrCreate}
        - name: logins
          secret:
            secretName: agentenv-registries
            optional: true
            items: [{key: .dockerconfigjson, path: config.json}]
---
# Nodes speak plain HTTP, so only gateways and other nodes may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agentenv-node
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: agentenv-node}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - key: app.kubernetes.io/name
                operator: In
                values: [agentenv-node, agentenv-gateway]
