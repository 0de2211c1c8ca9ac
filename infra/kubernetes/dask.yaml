# Deployments, not the Dask operator's resources: the operator restarts nothing when the image
# changes, and scales down only through the scheduler's HTTP port, which has no authentication.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Service
    metadata:
      name: dask-scheduler
    spec:
      selector: {app: dask-scheduler}
      ports: [{name: comm, port: 8786, targetPort: comm}]

  - apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: dask-scheduler
    spec:
      replicas: 1
      strategy: {type: Recreate}  # never two schedulers, or workers of two versions
      selector:
        matchLabels: {app: dask-scheduler}
      template:
        metadata:
          labels: {app: dask-scheduler}
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false  # Dask would read DASK_SCHEDULER_PORT and the like as settings
          securityContext: &user
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: scheduler
              image: drpipe
              args: [dask, scheduler, --protocol=tls, --no-dashboard, "--dashboard-address=127.0.0.1:0",
                     --tls-ca-file=/tls/ca.crt, --tls-cert=/tls/tls.crt, --tls-key=/tls/tls.key]
              ports: [{name: comm, containerPort: 8786}]
              readinessProbe:
                tcpSocket: {port: comm}
              resources:
                limits: {cpu: "1", memory: 2Gi}
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
          volumes: [{name: tls, secret: {secretName: dask-tls}}]

  - apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: dask-worker
    spec:
      replicas: 4
      strategy: {type: Recreate}
      selector:
        matchLabels: {app: dask-worker}
      template:
        metadata:
          labels: {app: dask-worker}
        spec: &pod
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          containers:
            - &container
              name: worker
              image: drpipe
              # With a limit of its own, a worker would pause at 80% of it, and might never resume.
              args: [dask, worker, "tls://dask-scheduler:8786", --nthreads=1, --memory-limit=0,
                     --no-dashboard, "--dashboard-address=127.0.0.1:0",
                     --tls-ca-file=/tls/ca.crt, --tls-cert=/tls/tls.crt, --tls-key=/tls/tls.key]
              envFrom: [{secretRef: {name: s3, optional: true}}]
              resources:
                limits: {cpu: "1", memory: 4Gi}
              securityContext: *unprivileged
              volumeMounts:
                - {name: tls, mountPath: /tls, readOnly: true}
                - {name: workspace, mountPath: /workspace}
                - {name: data, mountPath: /data, readOnly: true}
          volumes:
            - {name: tls, secret: {secretName: dask-tls}}
            - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
            - {name: data, persistentVolumeClaim: {claimName: data}}

  - apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: dask-gpu-worker
    spec:
      replicas: 0  # one for each device
      strategy: {type: Recreate}
      selector:
        matchLabels: {app: dask-gpu-worker}
      template:
        metadata:
          labels: {app: dask-gpu-worker}
        spec:
          <<: *pod
          containers:
            - <<: *container
              args: [dask, worker, "tls://dask-scheduler:8786", --nthreads=1, --memory-limit=0,
                     --no-dashboard, "--dashboard-address=127.0.0.1:0",
                     --tls-ca-file=/tls/ca.crt, --tls-cert=/tls/tls.crt, --tls-key=/tls/tls.key,
                     --resources=GPU=1]
              resources:
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
