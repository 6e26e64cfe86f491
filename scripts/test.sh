#!/usr/bin/env bash
# Runs every test, or with an argument those that match it. With CI set, any skip but Firecracker's fails.
#
# Tests are built as the caller, and run as root in a network namespace with no uplink. That keeps a
# broken guard's packets off the network, and proves that nothing after set-up needs it: set-up
# itself runs again in there.
#
# A test spends much of its time waiting for one guest, so the suite runs in lanes, each in such a namespace.
. "$(dirname "$0")/lib.sh"
cd "$repo"

# in_lane PROGRAM PATTERN LANE prints a pattern for that lane's tests. A test's name alone decides its
# lane, so adding one moves no other.
in_lane() {
  if [ "$2" != . ]; then
    printf %s "$2"
    return
  fi
  local all name sum names=
  all=$("$1" -test.list .) || return
  for name in $all; do
    if [ -z "$FIREBREAK_TEST_LONG" ] && grep -qxF "$name" "$repo/test/long-only.txt"; then continue; fi
    sum=$(cksum <<<"$name")
    if [ $((${sum% *} % FIREBREAK_TEST_LANES + 1)) = "$3" ]; then names+="|$name"; fi
  done
  printf '^(%s)$' "${names#|}"
}

if [ "${1:-}" = --lane ]; then
  lane=$2 pattern=$3 status=0 limit=80m
  shift 3
  ip link set lo up
  if [ -n "$FIREBREAK_TEST_LONG" ]; then limit=4h; fi
  for dir in "$@"; do
    echo "# ${dir#"$repo"/}"
    program=$repo/build/tests/$(basename "$dir").test
    mine=$(in_lane "$program" "$pattern" "$lane")
    (cd "$dir" && TMPDIR=/var/tmp "$program" -test.v -test.timeout "$limit" -test.run "$mine") || status=1
  done
  exit "$status"
fi

if [ "${1:-}" = --sealed ]; then
  pattern=$2 status=0 running=()
  ip link set lo up
  as_caller=(setpriv --reuid "$3" --regid "$4" --clear-groups)
  shift 4
  "${as_caller[@]}" scripts/setup.sh
  for lane in $(seq "$FIREBREAK_TEST_LANES"); do
    unshare --net scripts/test.sh --lane "$lane" "$pattern" "$@" 2>&1 | "${as_caller[@]}" tee "build/lanes/$lane.log" | sed -un '/^--- /p' &
    running+=($!)
  done
  for lane in "${running[@]}"; do wait "$lane" || status=1; done
  exit "$status"
fi

step "Building the tests"
mapfile -t packages < <(go list -buildvcs=false -f '{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}' ./...)
go test -trimpath -c -o build/tests/ "${packages[@]}"
go build -trimpath -buildvcs=false -o build/examples/ ./examples/...

# A pattern may name subtests, which cannot be listed. On KVM, tests of leaks look at the whole machine's cgroups.
lanes=${FIREBREAK_TEST_LANES:-2}
if [ -n "${1:-}${FIREBREAK_TEST_DRIVER:-}" ] || [ "$(nproc)" = 1 ]; then lanes=1; fi
[[ $lanes =~ ^[1-9]$ ]] || die "FIREBREAK_TEST_LANES is $lanes; it must be from 1 to 9"

# Only what the tests and Go need, since sudo logs its command line.
environment=(PATH="$PATH" HOME="$HOME" GOMODCACHE="$(go env GOMODCACHE)" GOCACHE="$(go env GOCACHE)" FIREBREAK_TEST_PREFIX="$repo"
  FIREBREAK_TEST_LONG="${FIREBREAK_TEST_LONG:-}" FIREBREAK_TEST_DRIVER="${FIREBREAK_TEST_DRIVER:-}" FIREBREAK_TEST_LANES="$lanes"
  FIREBREAK_TEST_SOAK="${FIREBREAK_TEST_SOAK:-}" FIREBREAK_TEST_SEED="${FIREBREAK_TEST_SEED:-}" FIREBREAK_TEST_SERVERS="${FIREBREAK_TEST_SERVERS:-}"
  FIREBREAK_TEST_WRITE_FIXTURE="${FIREBREAK_TEST_WRITE_FIXTURE:-}")
log=build/test.log
status=0
rm -rf build/lanes
mkdir build/lanes
as_root env "${environment[@]}" unshare --net scripts/test.sh --sealed "${1:-.}" "$(id -u)" "$(id -g)" "${packages[@]}" || status=$?
cat build/lanes/*.log >"$log"

# What each test that failed or was skipped has said, and any crash.
awk '/^=== (RUN|CONT|NAME)/ { test = $3; next }
  /^=== / { next }
  /^(panic|fatal error):/ { crashed = 1 }
  /^# / { crashed = 0; delete said }
  crashed { print; next }
  /^ *--- (FAIL|SKIP):/ { print; printf "%s", said[$3]; next }
  /^ *--- PASS:/ { next }
  { said[test] = said[test] $0 "\n" }' "$log"
count() { grep -c -- "^ *--- $1:" "$log" || true; }
echo "$(count PASS) passed, $(count FAIL) failed, $(count SKIP) skipped; $log has all output"
if [ -z "${1:-}${FIREBREAK_TEST_LONG:-}" ]; then echo "$(grep -c ^Test test/long-only.txt) slow tests are left to \`make test-long\`; test/long-only.txt lists them"; fi
if [ -n "${CI:-}" ] && grep -- '--- SKIP:' "$log" | grep -vi firecracker; then
  die "only Firecracker's tests may be skipped in CI"
fi
exit "$status"
