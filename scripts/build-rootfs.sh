#!/usr/bin/env bash
# Builds the base root image from Debian packages, and unpacks the guest kernel's package.
# Needs root and the network. FIREBREAK_DEBIAN_MIRROR adds to mmdebstrap's arguments in place of
# its default mirror: one or more URLs, which must include the security suite for the kernel.
#
# Usage: build-rootfs.sh OUT    writes OUT/root.erofs and OUT/kernel.deb
. "$(dirname "$0")/lib.sh"

out=$(realpath "$1")
tools=nmap,ffuf,sqlmap,curl,bind9-dnsutils,netcat-openbsd,iputils-ping,git,python3,python3-pip
support=ca-certificates,iproute2,procps,netbase,nftables,python3-venv,python-is-python3
# Linux 6.12 rather than the suite's own 6.1, which cannot notice that it was restored (VMGENID).
kernel=linux-image-6.12-cloud-amd64

work=$(mktemp -d /var/tmp/firebreak-image.XXXXXX)
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"

# shellcheck disable=SC2016,SC2086 # The hooks expand their own variables; the mirror is a list.
mmdebstrap --mode=root --variant=minbase --architectures=amd64 --include="$tools,$support" \
  --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
  --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*/*' \
  --customize-hook="cd '$work'"' && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" &&
    apt-get -o APT::Sandbox::User=root download $(apt-cache depends '$kernel' | sed -n "s/^ *Depends: //p")' \
  bookworm "$work/root" ${FIREBREAK_DEBIAN_MIRROR:-}

# The guest agent writes these at boot; the build host's must not leak into the image.
rm -f "$work/root/etc/resolv.conf" "$work/root/etc/hostname"
# A sandbox is disposable, so pip may install into the system's Python.
rm -f "$work"/root/usr/lib/python3*/EXTERNALLY-MANAGED

mkfs.erofs "$work/root.erofs" "$work/root" >/dev/null
owner=$(stat -c %u:%g "$out")
install -m 644 -o "${owner%:*}" -g "${owner#*:}" "$work"/linux-image-*.deb "$out/kernel.deb"
install -m 644 -o "${owner%:*}" -g "${owner#*:}" "$work/root.erofs" "$out/root.erofs"
