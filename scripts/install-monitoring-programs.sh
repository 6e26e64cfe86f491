#!/usr/bin/env bash
# Puts in build/host the programs that check metrics, alert rules and traces, unless it has them. It sets up no service.
. "$(dirname "$0")/lib.sh"
mkdir -p "$repo/build/host"

# Neither Debian nor conda-forge has the OpenTelemetry Collector. This is its OTLP receiver, without the rest.
key=$(digest "$repo"/tools/otlp-receiver/{go.sum,main.go})
if ! fresh otlp-receiver "$key"; then
  step "Building the OpenTelemetry Collector's receiver in build/host"
  GOWORK=off go -C "$repo/tools/otlp-receiver" build -trimpath -buildvcs=false -ldflags='-s -w' -o "$repo/build/host/otlp-receiver" .
  stamp otlp-receiver "$key"
fi

# Installed, Prometheus would listen on port 9090 from now on. Tests need only its checker.
if ! command -v promtool >/dev/null; then
  step "Unpacking promtool in build/host"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  # Older releases have it in the server's package.
  download() { apt-get download -qq -o APT::Sandbox::User=root promtool 2>/dev/null || apt-get download -qq -o APT::Sandbox::User=root prometheus; }
  download || { as_root apt-get update -qq || true; download; }
  dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
  install usr/bin/promtool "$repo/build/host/promtool"
fi
