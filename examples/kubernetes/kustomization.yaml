apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - api.yaml
configMapGenerator:
  - name: api
    namespace: shop
    files: [server.py]
