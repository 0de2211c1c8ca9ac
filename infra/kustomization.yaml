# kubectl apply -k infra. Needs KubeRay and a Prefect server: docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: drpipe

resources:
  - kubernetes/namespace.yaml
  - kubernetes/volumes.yaml
  - kubernetes/dask.yaml
  - kubernetes/ray.yaml
  - kubernetes/prefect-worker.yaml
  - kubernetes/serve.yaml

# components: [kubernetes/s3]  # with the photographs and the workspace in S3

images:
  - name: drpipe
    newName: registry.invalid/drpipe  # where you pushed the image
    newTag: 0.2.0

configMapGenerator:
  - name: prefect
    literals:
      - PREFECT_API_URL=http://prefect-server.prefect:4200/api  # your server

secretGenerator:
  - name: passwords
    envs: [secrets/env]
  - name: dask-tls
    files: [secrets/ca.crt, secrets/tls.crt, secrets/tls.key]
  - name: ray-token
    files: [auth_token=secrets/ray-token]

generatorOptions:
  disableNameSuffixHash: true  # kustomize does not rewrite names inside custom resources
