# The loop decides every second.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../files
patches:
  - target: {kind: StatefulSet, name: analyzer}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --interval=1s}
  - target: {kind: DaemonSet, name: agent}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --report-interval=500ms}
