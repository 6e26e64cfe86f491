#!/usr/bin/env bash
# Runs the benchmarks and writes bench.json; arguments go to test/bench.
. "$(dirname "$0")/lib.sh"
cd "$repo"

go build -trimpath -buildvcs=false -o build/bench ./test/bench
as_root env PATH="$PATH" build/bench -prefix "$repo" "$@" >build/bench.json
mv build/bench.json bench.json
