version: v2
modules:
  - path: proto
  - path: third_party/protovalidate
    lint:
      ignore: [third_party/protovalidate]
lint:
  use: [STANDARD]
breaking:
  use: [FILE]
