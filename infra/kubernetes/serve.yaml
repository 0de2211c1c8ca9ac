# Restarts until the model has a champion. See docs/serving.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  replicas: 1
  selector:
    matchLabels: {app: serve}
  template:
    metadata:
      labels: {app: serve}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: drpipe
          args: [drpipe, serve, --model=dr, --host=0.0.0.0, --port=8000]
          envFrom: [{secretRef: {name: s3, optional: true}}]
          env:
            - {name: OMP_NUM_THREADS, value: "2"}  # the CPU limit: torch counts the node's cores
            - name: DRPIPE_SERVE_TOKEN
              valueFrom:
                secretKeyRef: {name: passwords, key: DRPIPE_SERVE_TOKEN, optional: true}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 20
          resources:
            limits: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: workspace, mountPath: /workspace, readOnly: true}
      volumes:
        - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
---
apiVersion: v1
kind: Service
metadata:
  name: serve
spec:
  selector: {app: serve}
  ports: [{name: http, port: 8000, targetPort: http}]
