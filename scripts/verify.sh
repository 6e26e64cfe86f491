#!/usr/bin/env bash
# Runs the linters, and checks that generated code is what its sources give and that the API is not broken.
# Changes nothing.
. "$(dirname "$0")/lib.sh"
cd "$repo"
tools=build/tools

step "buf"
$tools/buf lint
$tools/buf format --diff --exit-code proto
scripts/check-api.sh

step "Generated code"
fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
$tools/printvalidate | diff -u third_party/protovalidate/buf/validate/validate.proto - || die "run \`make generate\`"
$tools/buf generate --output "$fresh"
diff -ru gen "$fresh/gen" || die "gen/ is out of date; run \`make generate\`"
scripts/generate-python.sh --check

step "golangci-lint"
$tools/golangci-lint run ./... ./examples/...

step "ruff"
build/venv/bin/ruff check --no-cache
build/venv/bin/ruff format --no-cache --diff

step "mypy"
(cd sdk/python && "$repo/build/python/bin/python" -m mypy --strict --cache-dir "$repo/build/mypy")

step "shellcheck"
shellcheck --external-sources --source-path=SCRIPTDIR --exclude=SC1091 scripts/*.sh .ci/run \
  deploy/debian/{postinst,prerm,postrm} deploy/helm/firebreak/files/*.sh
