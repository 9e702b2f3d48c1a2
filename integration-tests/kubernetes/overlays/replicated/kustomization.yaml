# What `files` and `hurried` do, for two of each service.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../../deploy/kubernetes-ha
patches:
  - target: {kind: StatefulSet, name: analyzer}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --interval=1s}
  - target: {kind: DaemonSet, name: agent}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --report-interval=500ms}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cores=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --allow-path=/srv/weir}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: files, mountPath: /srv/weir}}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: files, hostPath: {path: /srv/weir}}}
