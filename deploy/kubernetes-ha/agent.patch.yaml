- {op: test, path: /spec/template/spec/containers/0/args/1, value: "--analyzer=analyzer.weir.svc:7700"}
- op: replace
  path: /spec/template/spec/containers/0/args/1
  value: --analyzer=analyzer-0.weir.svc:7700,analyzer-1.weir.svc:7700
# An agent that joined earlier would else keep the one address that it was given, until it renews its certificate.
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --monitor=monitor-0.weir.svc:7701,monitor-1.weir.svc:7701
