apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray
spec:
  rayVersion: 2.61.0
  upgradeStrategy: {type: Recreate}  # otherwise pods keep their image when the tag changes
  authOptions: {mode: token, secretName: ray-token}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {node-manager-port: "6380", num-cpus: "0", include-dashboard: "false"}
    template:
      spec: &pod
        automountServiceAccountToken: false
        securityContext:
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
          - &container
            name: ray
            image: drpipe
            envFrom: [{secretRef: {name: s3, optional: true}}]
            resources:
              limits: {cpu: "1", memory: 4Gi}
            # KubeRay's own probes need the dashboard's agent, which the image leaves out.
            readinessProbe:
              tcpSocket: {port: 6380}
            livenessProbe:
              tcpSocket: {port: 6380}
              initialDelaySeconds: 120
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: workspace, mountPath: /workspace}
              - {name: data, mountPath: /data, readOnly: true}
        volumes:
          - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
          - {name: data, persistentVolumeClaim: {claimName: data}}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          <<: *pod
          containers:
            - <<: *container
              resources:
                limits: {cpu: "4", memory: 16Gi}
    - groupName: gpu
      replicas: 0  # one for each device
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          <<: *pod
          containers:
            - <<: *container
              resources:
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
