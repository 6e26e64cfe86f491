from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from codegen import api, blocking, messages

SDK = Path(__file__).resolve().parent.parent
PACKAGE = SDK / "src" / "firebreak"


def tidy(ruff: str, path: Path, text: str) -> str:
    for step in ["check", "--select", "I,F401,RUF022", "--fix-only"], ["format"]:
        argv = [ruff, *step, "--quiet", "--no-cache", "--stdin-filename", str(path)]
        text = subprocess.run(argv, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=SDK).stdout
    return text


def generate(ruff: str) -> dict[Path, str]:
    protos = messages.public_protos(SDK.parent.parent)
    files = {PACKAGE / "v1" / name: text for name, text in messages.modules(protos).items()}
    ours = {PACKAGE / "v1" / "__init__.py": messages.index(protos), PACKAGE / "_async" / "api.py": api.module(protos)}
    sources = {path.name: path.read_text() for path in (PACKAGE / "_async").glob("*.py")}
    sources["api.py"] = ours[PACKAGE / "_async" / "api.py"]
    for name, text in sources.items():
        if name not in blocking.WRITTEN_TWICE:
            ours[PACKAGE / "_sync" / name] = blocking.translate(name, text)
    return files | {path: tidy(ruff, path, text) for path, text in ours.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="codegen")
    parser.add_argument("--ruff", required=True, help="the program")
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if anything would change")
    options = parser.parse_args()

    files = generate(options.ruff)
    present = [
        *PACKAGE.glob("v1/*.py*"),
        *(p for p in PACKAGE.glob("_sync/*.py") if p.name not in blocking.WRITTEN_TWICE),
    ]
    left_over = [path for path in present if path not in files]
    changed = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    if options.check:
        if stale := sorted(str(path.relative_to(SDK)) for path in changed + left_over):
            sys.exit(f"error: out of date in sdk/python: {', '.join(stale)}; run `make generate`")
        return
    for path in left_over:
        path.unlink()
    for path in changed:
        path.parent.mkdir(exist_ok=True)
        path.write_text(files[path])


main()
