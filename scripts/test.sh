#!/usr/bin/env bash
# Runs every test, or with an argument those that match it. With CI set, any skip but Firecracker's fails.
#
# Tests are built as the caller, and run as root in a network namespace with no uplink. That keeps a
# broken guard's packets off the network, and proves that nothing after set-up needs it: set-up
# itself runs again in there.
. "$(dirname "$0")/lib.sh"
cd "$repo"

if [ "${1:-}" = --sealed ]; then
  pattern=$2 uid=$3 gid=$4
  shift 4
  ip link set lo up
  setpriv --reuid "$uid" --regid "$gid" --clear-groups scripts/setup.sh
  status=0 limit=80m
  if [ -n "$FIREBREAK_TEST_LONG" ]; then limit=4h; fi
  # One package at a time, since those with guests keep the CPUs busy.
  for dir in "$@"; do
    echo "# ${dir#"$repo"/}"
    (cd "$dir" && TMPDIR=/var/tmp "$repo/build/tests/$(basename "$dir").test" -test.v -test.timeout "$limit" -test.run "$pattern") || status=1
  done
  exit "$status"
fi

step "Building the tests"
mapfile -t packages < <(go list -buildvcs=false -f '{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}' ./...)
go test -trimpath -c -o build/tests/ "${packages[@]}"
go build -trimpath -buildvcs=false -o build/examples/ ./examples/...

# Only what the tests and Go need, since sudo logs its command line.
environment=(PATH="$PATH" HOME="$HOME" GOMODCACHE="$(go env GOMODCACHE)" GOCACHE="$(go env GOCACHE)" FIREBREAK_TEST_PREFIX="$repo"
  FIREBREAK_TEST_LONG="${FIREBREAK_TEST_LONG:-}" FIREBREAK_TEST_DRIVER="${FIREBREAK_TEST_DRIVER:-}")
log=build/test.log
status=0
as_root env "${environment[@]}" unshare --net scripts/test.sh --sealed "${1:-}" "$(id -u)" "$(id -g)" "${packages[@]}" 2>&1 |
  tee "$log" | grep --line-buffered -v -e '^=== ' -e 'no tests to run' || status=$?

count() { grep -c -- "^ *--- $1:" "$log" || true; }
echo "$(count PASS) passed, $(count FAIL) failed, $(count SKIP) skipped"
if [ -n "${CI:-}" ] && grep -- '--- SKIP:' "$log" | grep -vi firecracker; then
  die "only Firecracker's tests may be skipped in CI"
fi
exit "$status"
