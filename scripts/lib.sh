# Shared by the scripts in this directory. Source it; do not run it.
# shellcheck shell=bash
set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PATH="$repo/build/go/bin:$PATH:/usr/sbin:/sbin:$repo/build/host"
export CGO_ENABLED=0

step() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# as_root runs a command as root, through sudo only when the caller is not root already.
as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  else
    command -v sudo >/dev/null || die "$1 needs root and sudo is not installed; run this as root"
    sudo --preserve-env=http_proxy,https_proxy,no_proxy "$@"
  fi
}

# apt_install installs those of the named packages that are missing.
apt_install() {
  local missing=() package
  for package in "$@"; do
    [ "$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  step "Installing ${missing[*]}"
  # One unreachable third-party source fails the update but need not fail the install.
  as_root apt-get update -qq || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# fresh STAMP KEY succeeds if the work that STAMP records was done with the same KEY.
fresh() { [ "$(cat "$repo/build/stamps/$1" 2>/dev/null)" = "$2" ]; }

stamp() {
  mkdir -p "$repo/build/stamps"
  printf '%s\n' "$2" >"$repo/build/stamps/$1"
}

digest() { cat "$@" | sha256sum | cut -d' ' -f1; }
