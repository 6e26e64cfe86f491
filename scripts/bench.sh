#!/usr/bin/env bash
# Runs the benchmarks, and writes bench.json and a chart of it, build/bench.svg. Arguments go to test/bench.
. "$(dirname "$0")/lib.sh"
cd "$repo"

packages=()
for pair in mitmdump:mitmproxy nmap:nmap; do
  command -v "${pair%:*}" >/dev/null || packages+=("${pair#*:}")
done
apt_install "${packages[@]}"

go build -trimpath -buildvcs=false -o build/bench ./test/bench
status=0
as_root env PATH="$PATH" build/bench -prefix "$repo" "$@" >build/bench.json || status=$?
if [ -s build/bench.json ]; then # It has the measures that worked.
  mv build/bench.json bench.json
  build/bench -chart <bench.json >build/bench.svg
fi
exit "$status"
