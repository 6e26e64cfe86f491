#!/usr/bin/env bash
# Installs the programs that tests and benchmarks run on the host, unless it has them. It sets up no service.
. "$(dirname "$0")/lib.sh"

# Each is a program and its package: clients that must trust an engagement's CA, tools whose direct
# findings are compared with a guest's, a reader of captures, a source of load, a terminal, and what the docs pipe JSON to.
wanted=(curl:curl git:git node:nodejs javac:default-jdk-headless ffuf:ffuf sqlmap:sqlmap tshark:tshark wrk:wrk tmux:tmux jq:jq)
# Ubuntu's Chromium is a snap, which brings a daemon. Its test is skipped there.
if grep -qx ID=debian /etc/os-release; then wanted+=(chromium:chromium); fi
packages=()
for pair in "${wanted[@]}"; do
  command -v "${pair%:*}" >/dev/null || packages+=("${pair#*:}")
done
apt_install "${packages[@]}"

requirements=$repo/test/testdata/clients/requirements.txt
key=$(digest "$requirements")
if ! fresh clients "$key"; then
  step "Installing the official Anthropic, OpenAI, MCP and OpenTelemetry clients in build/clients"
  /usr/bin/python3 -m venv --clear "$repo/build/clients"
  "$repo/build/clients/bin/pip" install --quiet -r "$requirements"
  stamp clients "$key"
fi

# Installed, nginx would listen on port 80 from now on. Tests need only the program.
if ! command -v nginx >/dev/null; then
  step "Unpacking nginx in build/host"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  # Older releases have the program in nginx-light.
  download() { apt-get download -qq -o APT::Sandbox::User=root nginx nginx-light; }
  download || { as_root apt-get update -qq || true; download; }
  for package in *.deb; do dpkg-deb -x "$package" .; done
  install -D usr/sbin/nginx "$repo/build/host/nginx"
fi

servers=$repo/build/servers

# Installed, PostgreSQL would make a database and listen from now on. Only its libraries are installed.
if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null && ! fresh postgresql unpacked; then
  step "Unpacking PostgreSQL in build/servers"
  needs() { apt-cache depends --important "$1" | sed -n "s/^ *Depends: \($2\)$/\1/p"; }
  server_package() { needs postgresql 'postgresql-[0-9]*'; }
  package=$(server_package) || { as_root apt-get update -qq || true; package=$(server_package); }
  # LLVM is only for compiling queries.
  mapfile -t libraries < <(needs "$package" 'lib.*' | grep -v libllvm)
  apt_install "${libraries[@]}"
  rm -rf "$servers/postgresql"
  mkdir -p "$servers/postgresql"
  cd "$servers/postgresql"
  download() { apt-get download -qq -o APT::Sandbox::User=root "$package"; }
  download || { as_root apt-get update -qq || true; download; }
  dpkg-deb -x ./*.deb .
  rm -rf ./*.deb usr/share/{doc,locale,man} usr/share/postgresql/*/man usr/lib/postgresql/*/lib/bitcode
  stamp postgresql unpacked
fi

# Debian has no S3 server. Without one, only the tests that need it fail.
if ! command -v weed >/dev/null && [ ! -x "${FIREBREAK_TEST_SERVERS:-$servers}/seaweedfs/bin/weed" ]; then
  if command -v micromamba >/dev/null; then
    step "Installing SeaweedFS in build/servers"
    rm -rf "$servers/seaweedfs"
    micromamba create --yes --quiet --prefix "$servers/seaweedfs" --override-channels --channel conda-forge 'seaweedfs>=4.18,<5'
  else
    step "The tests of S3 will fail: put micromamba on the PATH and run this again, or put SeaweedFS's weed on the PATH"
  fi
fi

# Debian has no grpcurl either. A test follows docs/api.md with it.
package=grpcurl=1.9.3
if ! command -v grpcurl >/dev/null && ! fresh grpcurl "$package"; then
  if command -v micromamba >/dev/null; then
    step "Installing grpcurl in build/grpcurl"
    rm -rf "$repo/build/grpcurl"
    micromamba create --yes --quiet --prefix "$repo/build/grpcurl" --override-channels --channel conda-forge "$package"
    stamp grpcurl "$package"
  else
    step "The test of grpcurl will fail: put micromamba on the PATH and run this again, or put grpcurl on the PATH"
  fi
fi
