"""Generates firebreak.v1 with protoc and mypy-protobuf."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from codegen import HEADER

_PUBLIC = "firebreak/v1/"
_VALIDATE = "buf/validate/validate.proto"


def _protoc(*args: str) -> None:
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *args], check=True)


def public_protos(repo: Path) -> FileDescriptorSet:
    """Compiles the public API without its custom options, which only the server reads.

    With them the SDK would have to ship a `buf.validate` and register extensions of protobuf's own messages, and
    either could clash with another distribution's.
    """
    root = repo / "proto"
    with tempfile.TemporaryDirectory() as work:
        out = Path(work, "set")
        sources = sorted(str(path) for path in (root / _PUBLIC).glob("*.proto"))
        includes = [f"-I{root}", f"-I{repo / 'third_party/protovalidate'}"]
        _protoc(*includes, "--include_imports", "--include_source_info", f"--descriptor_set_out={out}", *sources)
        compiled = FileDescriptorSet.FromString(out.read_bytes())
    compiled.DiscardUnknownFields()  # To this process, that is what the options are.
    homes: dict[str, str] = {}
    for file in compiled.file:
        homes |= {f".{file.package}.{message.name}": file.name for message in file.message_type}
        homes |= {f".{file.package}.{enum.name}": file.name for enum in file.enum_type}
    for file in public(compiled):
        del file.extension[:]
        types = [
            field.type_name
            for message in file.message_type
            for m in (message, *message.nested_type)
            for field in m.field
        ]
        types += [name for service in file.service for m in service.method for name in (m.input_type, m.output_type)]
        used = {homes.get(name) for name in types}
        file.dependency[:] = [name for name in file.dependency if name in used]
    return FileDescriptorSet(file=[file for file in compiled.file if file.name != _VALIDATE])


def public(protos: FileDescriptorSet) -> list[FileDescriptorProto]:
    return sorted((file for file in protos.file if file.name.startswith(_PUBLIC)), key=lambda file: file.name)


def modules(protos: FileDescriptorSet) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as work:
        Path(work, "set").write_bytes(protos.SerializeToString())
        plugin = Path(work, "protoc-gen-mypy")  # Its own script names the path at which it was installed.
        plugin.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "from mypy_protobuf.main import main; main()"\n')
        plugin.chmod(0o755)
        outputs = [f"--python_out={work}", f"--mypy_out=quiet:{work}"]
        _protoc(f"--descriptor_set_in={work}/set", f"--plugin={plugin}", *outputs, *(f.name for f in public(protos)))
        return {path.name: path.read_text() for path in Path(work, _PUBLIC).iterdir()}


def index(protos: FileDescriptorSet) -> str:
    lines = [HEADER.format("") + '"""The messages and enums of the API, as in proto/firebreak/v1."""', ""]
    everything = []
    for file in public(protos):
        names = [message.name for message in file.message_type] + [enum.name for enum in file.enum_type]
        lines.append(f"from firebreak.v1.{Path(file.name).stem}_pb2 import {', '.join(names)}")
        everything += names
    return "\n".join([*lines, "", f"__all__ = {everything!r}", ""])
