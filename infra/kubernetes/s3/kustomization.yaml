# Replaces the shared volumes by empty directories. The secret `s3` names the workspace.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - target: {kind: PersistentVolumeClaim}
    patch: |
      {apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: any}, $patch: delete}
  - target: {kind: Deployment, name: ".*-worker"}
    patch: |
      - {op: replace, path: /spec/template/spec/volumes/1, value: {name: workspace, emptyDir: {}}}
      - {op: replace, path: /spec/template/spec/volumes/2, value: {name: data, emptyDir: {}}}
  - target: {kind: Deployment, name: serve}
    patch: |
      - {op: replace, path: /spec/template/spec/volumes/0, value: {name: workspace, emptyDir: {}}}
  - target: {kind: RayCluster}
    patch: |
      - op: replace
        path: /spec/headGroupSpec/template/spec/volumes
        value: &volumes [{name: workspace, emptyDir: {}}, {name: data, emptyDir: {}}]
      - {op: replace, path: /spec/workerGroupSpecs/0/template/spec/volumes, value: *volumes}
      - {op: replace, path: /spec/workerGroupSpecs/1/template/spec/volumes, value: *volumes}
