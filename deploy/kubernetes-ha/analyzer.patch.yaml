- op: replace
  path: /spec/template/spec/containers/0/args
  value:
    - analyzer
    - --listen=0.0.0.0:7700
    - --advertise=$(POD).weir.svc:7700
    - --data-dir=/var/lib/weir/analyzer
    - --monitor=monitor-0.weir.svc:7701,monitor-1.weir.svc:7701
    - --planner=planner-0.weir.svc:7702,planner-1.weir.svc:7702
    - --tuner=tuner-0.weir.svc:7703,tuner-1.weir.svc:7703
    - --ca-dir=/etc/weir/authority
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: WEIR_STORE, valueFrom: {secretKeyRef: {name: store, key: url}}}
# The URL can name the server's authority as sslrootcert=/etc/weir/store/ca.pem.
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: store, mountPath: /etc/weir/store, readOnly: true}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: store, secret: {secretName: store, defaultMode: 0440}}
# The data directory is only a cache, so no disk ties an analyzer to a zone.
- {op: remove, path: /spec/volumeClaimTemplates}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: data, emptyDir: {sizeLimit: 2Gi}}
