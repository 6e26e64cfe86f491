#!/usr/bin/env bash
# Installs what the Python SDK's generator, type check and tests need in build/python, with the SDK itself as a link
# to its source. build/wheelhouse lets the tests install the SDK elsewhere with no network.
. "$(dirname "$0")/lib.sh"
cd "$repo"

requirements=sdk/python/requirements-dev.txt
key="$(digest "$0" $requirements sdk/python/pyproject.toml) $repo"
if fresh python "$key"; then exit; fi

step "Installing Inspect, gRPC, mypy and pytest in build/python"
/usr/bin/python3 -m venv --clear build/python
pip=(build/python/bin/python -m pip --quiet)
"${pip[@]}" install --no-deps --no-compile -r $requirements
"${pip[@]}" install --no-deps --no-build-isolation --editable sdk/python
rm -rf build/wheelhouse
"${pip[@]}" download --dest build/wheelhouse --constraint $requirements flit_core grpcio protobuf PyYAML
# Tests run as root, so they write no bytecode. This compiles what they use, which is a small part of the whole.
env -u PYTHONDONTWRITEBYTECODE build/python/bin/python -c 'import inspect_ai._cli.main, grpc.aio, pytest, yaml'
stamp python "$key"
