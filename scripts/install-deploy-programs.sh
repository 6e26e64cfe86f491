#!/usr/bin/env bash
# Installs the validators of deploy/ in build/deploy, unless it has them. It sets up no service.
# With --long it adds the slow ones. FIREBREAK_DEBIAN_MIRROR is as for build-rootfs.sh.
. "$(dirname "$0")/lib.sh"

out=$repo/build/deploy
mkdir -p "$out"

# from_conda PROGRAM PACKAGE=VERSION
from_conda() {
  if fresh "$1" "$2" && [ -x "$out/$1/bin/$1" ]; then return; fi
  if ! command -v micromamba >/dev/null; then
    if found=$(command -v "$1"); then
      install -d "$out/$1/bin" && ln -sf "$found" "$out/$1/bin/$1"
    else
      step "The tests that need $1 will fail: put it or micromamba on the PATH, and run this again"
    fi
    return
  fi
  step "Installing $1 in build/deploy"
  rm -rf "${out:?}/$1"
  micromamba create --quiet --yes --prefix "$out/$1" --override-channels --channel conda-forge "$2"
  stamp "$1" "$2"
}

# debian_root NAME PACKAGE,... writes NAME.tar: a minimal Debian with those packages and no others.
debian_root() {
  if fresh "$1-root" "$2" && [ -f "$out/$1.tar" ]; then return; fi
  step "Building build/deploy/$1.tar from Debian packages"
  # shellcheck disable=SC2086 # The mirror is a list.
  as_root env TMPDIR=/var/tmp mmdebstrap --quiet --mode=root --variant=apt --architectures=amd64 --include="$2" --format=tar \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg bookworm - ${FIREBREAK_DEBIAN_MIRROR:-} | cat >"$out/$1.tar"
  stamp "$1-root" "$2"
}

# The package has the program. It does not make systemd the machine's init.
command -v systemd-analyze >/dev/null || apt_install systemd
from_conda helm kubernetes-helm=4.2.0
[ "${1:-}" = --long ] || exit 0

from_conda kube-apiserver kubernetes-server=1.34.3
# Just what the package depends on, so that a missing dependency shows.
debian_root depends "$(sed -n 's/ |[^,]*//g; s/, /,/g; s/^Depends: //p' "$repo/deploy/debian/control")"
debian_root validators lintian,buildah
