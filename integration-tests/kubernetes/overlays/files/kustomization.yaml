# Files for pipelines on each node, and the same capacity on any machine.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../../deploy/kubernetes
patches:
  - target: {kind: DaemonSet, name: agent}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cores=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --allow-path=/srv/weir}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: files, mountPath: /srv/weir}}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: files, hostPath: {path: /srv/weir}}}
