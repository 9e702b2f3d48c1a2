version: v2
clean: true
inputs:
  - directory: ../../proto
    paths:
      - ../../proto/weir/v1
# Weir's protos name no Go package, so the stubs can live in any module.
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example.com/weir-example/gen
plugins:
  - local: [go, tool, protoc-gen-go]
    out: gen
    opt: paths=source_relative
  - local: [go, tool, protoc-gen-go-grpc]
    out: gen
    opt: paths=source_relative
