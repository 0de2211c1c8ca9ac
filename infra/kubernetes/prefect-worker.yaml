apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefect-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app: prefect-worker}
  template:
    metadata:
      labels: {app: prefect-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # Dask would read DASK_SCHEDULER_PORT and the like as settings
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # Kubernetes does not apply fsGroup to a ReadWriteMany volume unless its driver opts in.
      initContainers:
        - name: chown-workspace
          image: drpipe
          # An NFS export that squashes root refuses this, and may be writable nevertheless.
          args: [sh, -c, "chown --from=0 10001:10001 /workspace || true"]
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: [{name: workspace, mountPath: /workspace}]
      containers:
        - name: worker
          image: drpipe
          args: [drpipe-driver]
          envFrom: [{configMapRef: {name: prefect}}, {secretRef: {name: s3, optional: true}}]
          env:
            - {name: DRPIPE_DASK_ADDRESS, value: "tls://dask-scheduler:8786"}
            - {name: DRPIPE_DASK_TLS, value: /tls}
            - {name: DRPIPE_RAY_ADDRESS, value: "ray-head-svc:6379"}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: ray-token, key: auth_token}
            - name: PREFECT_API_AUTH_STRING
              valueFrom:
                secretKeyRef: {name: passwords, key: PREFECT_API_AUTH_STRING}
          resources:
            limits: {cpu: "2", memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: workspace, mountPath: /workspace}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - {name: tls, secret: {secretName: dask-tls}}
        - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
        - {name: data, persistentVolumeClaim: {claimName: data}}
        - {name: memory, emptyDir: {medium: Memory}}
