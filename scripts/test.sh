#!/usr/bin/env bash
# Runs every test; arguments go to `go test`. Tests are built as the caller, and only those that make
# namespaces or VMs run as root. With CI set, any skip but Firecracker's fails.
. "$(dirname "$0")/lib.sh"
cd "$repo"

# Everything runs in a namespace with no uplink, as the caller. That keeps a broken guard's packets
# off the network, and proves that nothing after set-up needs it: set-up itself runs again in there.
if [ -z "${FIREBREAK_TEST_SEALED:-}" ]; then
  mapfile -d '' environment < <(env -0)
  as_root env PATH="$PATH" unshare --net sh -c 'ip link set lo up && exec "$@"' - \
    setpriv --reuid "$(id -u)" --regid "$(id -g)" --init-groups env -i "${environment[@]}" FIREBREAK_TEST_SEALED=1 "$0" "$@"
  exit
fi
scripts/setup.sh

log=build/test.log
go build -trimpath -buildvcs=false -o build/examples/ ./examples/...
mapfile -t privileged < <(go list -f '{{.ImportPath}} {{.TestImports}} {{.XTestImports}}' ./... | awk '/internal\/testenv/ {print $1}')
mapfile -t plain < <(go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' ./... | grep -vxF "$(printf '%s\n' "${privileged[@]}")")

runner=
[ "$(id -u)" = 0 ] || runner=sudo
status=0
{
  go test -v -count=1 "$@" "${plain[@]}" || status=$?
  # One package at a time, since each keeps the CPUs busy with guests.
  go test -v -count=1 -p 1 -timeout 80m "$@" "${privileged[@]}" -exec \
    "$runner env 'PATH=$PATH' TMPDIR=/var/tmp 'FIREBREAK_TEST_PREFIX=$repo' FIREBREAK_TEST_LONG=${FIREBREAK_TEST_LONG:-} FIREBREAK_TEST_DRIVER=${FIREBREAK_TEST_DRIVER:-}" || status=$?
  exit "$status"
} 2>&1 | tee "$log" | grep --line-buffered -v '^=== ' || status=$?

count() { grep -c -- "^ *--- $1:" "$log" || true; }
echo "$(count PASS) passed, $(count FAIL) failed, $(count SKIP) skipped"
if [ -n "${CI:-}" ] && grep -- '--- SKIP:' "$log" | grep -vi firecracker; then
  die "only Firecracker's tests may be skipped in CI"
fi
exit "$status"
