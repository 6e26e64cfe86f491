#!/usr/bin/env bash
# Installs what is missing, and builds bin/firebreak and the base image. A step that is already done
# needs neither root nor the network. With FIREBREAK_SETUP=demo it leaves out the programs that only
# tests and benchmarks run.
. "$(dirname "$0")/lib.sh"
cd "$repo"

[ "$(uname -sm)" = "Linux x86_64" ] || die "Firebreak runs on Linux on x86-64, and this is $(uname -sm)"
command -v apt-get >/dev/null || die "set-up needs Debian or Ubuntu"

# To run VMs; to build the image; for the lab; for the emulated KVM host of the Firecracker
# tests; for the linters.
apt_install ca-certificates qemu-system-x86 e2fsprogs \
  mmdebstrap debian-archive-keyring erofs-utils cpio xz-utils zstd \
  nmap nftables iproute2 xfsprogs \
  busybox-static kmod \
  shellcheck python3-venv
[ "${FIREBREAK_SETUP:-}" = demo ] || scripts/install-test-programs.sh
scripts/install-go.sh
if [ "${FIREBREAK_SETUP:-}" != demo ]; then
  scripts/install-deploy-programs.sh
  scripts/install-monitoring-programs.sh
  scripts/install-python.sh
fi

key=$(digest go.sum tools/*/go.sum)
if ! fresh modules "$key"; then
  step "Downloading Go modules, those of the linters too"
  go mod download
  for tools in tools/*/; do GOWORK=off go -C "$tools" mod download; done
  stamp modules "$key"
fi

key=$(digest tools/lint/requirements.txt)
if ! fresh ruff "$key"; then
  step "Installing ruff in build/venv"
  /usr/bin/python3 -m venv build/venv
  build/venv/bin/pip install --quiet -r tools/lint/requirements.txt
  stamp ruff "$key"
fi

key=$(digest tools/interactsh/go.sum)
if [ "${FIREBREAK_SETUP:-}" != demo ] && ! fresh interactsh "$key"; then
  step "Building the interactsh client, which a test runs in a guest"
  GOWORK=off go -C tools/interactsh build -trimpath -buildvcs=false -ldflags='-s -w' -o "$repo/build/interactsh-client" \
    github.com/projectdiscovery/interactsh/cmd/interactsh-client
  stamp interactsh "$key"
fi

step "Building bin/firebreak (a few minutes, the first time)"
release=$(sed -n 's/^appVersion: //p' deploy/helm/firebreak/Chart.yaml)
go build -trimpath -buildvcs=false -ldflags="-X github.com/firebreak-dev/firebreak/internal/metrics.Version=$release" -o bin/firebreak ./cmd/firebreak
go build -trimpath -buildvcs=false -ldflags='-s -w' -o build/firebreak-guest ./cmd/firebreak-guest
scripts/build-image.sh
scripts/build-lab-images.sh

# Asked again only when /dev/kvm or the pinned release has changed.
key="$(stat -c %g:%a /dev/kvm 2>/dev/null || true) $(digest services/nodeagent/vmm/firecracker/release.go)"
if [ -e /dev/kvm ] && ! fresh firecracker "$key"; then
  step "Booting a guest on KVM, to see whether Firecracker can run here"
  mkdir -p libexec/firebreak
  if as_root env PATH="$PATH" bin/firebreak doctor --install-firecracker; then
    stamp firecracker "$key"
  else
    step "Firecracker was not installed, so QEMU will be used. The next \`make setup\` tries again."
  fi
fi
