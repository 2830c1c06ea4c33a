apiVersion: apps/v1
kind: Deployment
metadata:
  name: agentenv-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: agentenv-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: agentenv-gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: agentenv-gateway}
      containers:
        - name: gateway
          image: agentenv
          args: [gateway]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            - {name: API_ADDR, value: "0.0.0.0:8080"}
          envFrom:
            - configMapRef: {name: agentenv}
            - secretRef: {name: agentenv}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          # It waits for the database.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The Service goes on sending connections for a moment.
            preStop:
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata:
  name: agentenv-gateway
spec:
  selector: {app.kubernetes.io/name: agentenv-gateway}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: agentenv-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: agentenv-gateway}
