version: v2
clean: true
inputs:
  - directory: .
    paths: [proto/firebreak]
plugins:
  - local: build/tools/protoc-gen-go
    out: gen
    opt: paths=source_relative
  - local: build/tools/protoc-gen-go-grpc
    out: gen
    opt: paths=source_relative
