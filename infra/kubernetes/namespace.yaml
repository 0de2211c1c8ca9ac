apiVersion: v1
kind: Namespace
metadata:
  name: drpipe
  labels:
    # Every container meets `restricted`, except for the chown in prefect-worker.yaml.
    pod-security.kubernetes.io/enforce: baseline
    pod-security.kubernetes.io/audit: restricted
---
# Ray's token does not encrypt, so nothing outside the namespace may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-from-inside
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
