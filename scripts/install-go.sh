#!/usr/bin/env bash
# Puts the Go toolchain that go.mod asks for in build/go, unless the one on PATH is recent enough.
# Go publishes its toolchains as modules, so any older Go can download one and verify it against
# the checksum database.
. "$(dirname "$0")/lib.sh"

want=$(sed -n 's/^toolchain //p' "$repo/go.mod")
need=go$(sed -n 's/^go //p' "$repo/go.mod")
have=$(cd / && GOTOOLCHAIN=local go env GOVERSION 2>/dev/null) || have=
if [ -n "$have" ] && printf '%s\n' "$need" "$have" | sort -VC; then
  exit 0
fi

step "Installing $want in build/go (found: ${have:-no Go})"
[ -n "$have" ] || apt_install golang-go
source=$(cd / && GOTOOLCHAIN=local GOFLAGS='' go mod download -json "golang.org/toolchain@v0.0.1-$want.linux-amd64" |
  sed -n 's/^\t"Dir": "\(.*\)",$/\1/p') || true
[ -n "$source" ] || die "could not download $want; check that \`go mod download\` works, or install Go yourself"

mkdir -p "$repo/build"
rm -rf "$repo/build/go" "$repo/build/go.partial"
cp -r --no-preserve=mode "$source" "$repo/build/go.partial"
# A module keeps neither executable bits nor nested go.mod files.
chmod -R +x "$repo/build/go.partial/bin" "$repo/build/go.partial/pkg/tool"
find "$repo/build/go.partial" -name _go.mod -execdir cp _go.mod go.mod ';'
mv "$repo/build/go.partial" "$repo/build/go"
