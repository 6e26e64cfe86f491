#!/usr/bin/env bash
# Rewrites the Python SDK's messages, its method for each call, and its blocking client. With --check it changes
# nothing, and fails if any is out of date.
. "$(dirname "$0")/lib.sh"
cd "$repo/sdk/python"

"$repo/build/python/bin/python" -B -m codegen --ruff "$repo/build/venv/bin/ruff" "$@"
