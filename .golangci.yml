version: "2"
run:
  timeout: 20m
linters:
  default: standard
  enable:
    - bodyclose
    - containedctx
    - copyloopvar
    - errorlint
    - forcetypeassert
    - gocritic
    - misspell
    - nilerr
    - nilnil
    - nolintlint
    - rowserrcheck
    - sqlclosecheck
    - unconvert
    - usestdlibvars
  settings:
    errcheck:
      exclude-functions: [os.RemoveAll, fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    generated: strict
    rules:
      # Where a failed Close can lose data, the code checks it.
      - linters: [errcheck]
        text: "Error return value of `.*\\.Close` is not checked"
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/firebreak-dev/firebreak]
issues:
  max-same-issues: 0
  max-issues-per-linter: 0
