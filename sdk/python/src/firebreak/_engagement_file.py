"""Prepares an engagement file to be sent.

The server reads the text, and names any mistake. It opens no file, so this looks only for the keys that name one.
A Compose file, and a replica whose template has to be built, are the CLI's work.
"""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from firebreak import v1
from firebreak._config import StrPath
from firebreak.errors import InvalidArgumentError

Source = StrPath | Mapping[str, Any] | v1.EngagementFile

_MAX_TEXT = 2 << 20
_MAX_NAMED = 8 << 20
_BUILT = {"image", "files", "cpus", "memory", "disk"}


@dataclass(frozen=True)
class Prepared:
    file: v1.EngagementFile
    cli_directory: Path | None = None
    """Set if the CLI must send it, from there."""


def prepare(source: Source, name: str | None) -> Prepared:
    """Opens local files only if source is a path, since a mapping or a text may come from anybody."""
    directory = None
    if isinstance(source, v1.EngagementFile):
        file = v1.EngagementFile()
        file.CopyFrom(source)
    elif isinstance(source, Mapping):
        file = v1.EngagementFile(text=json.dumps(dict(source), indent=1, ensure_ascii=False, default=str))
    else:
        file = v1.EngagementFile(filename=os.fspath(source), text=_decode(Path(source)))
        directory = Path(source).absolute().parent

    top = _keys(_parse(file.text))
    if name is not None:
        file.text = _renamed(file, top.get("name"), name)
    if directory is None:
        return Prepared(file)
    if "compose" in top or any(_BUILT & _keys(replica).keys() for replica in _items(top.get("replicas"))):
        return Prepared(file, directory)

    def load(node: yaml.Node, key: str) -> bytes:
        try:
            return _read(directory / _text(node), _MAX_NAMED)
        except (OSError, InvalidArgumentError) as error:
            raise InvalidArgumentError(f"{file.filename}:{node.start_mark.line + 1}: {key}: {error}") from None

    if (node := _keys(top.get("scope")).get("file")) and _text(node):
        file.scope_file = load(node, "scope.file")
    for service in _items(top.get("services")):
        if (node := _keys(service).get("virtual")) and _text(node):
            file.files[_text(node)] = load(node, "services.virtual")
    return Prepared(file)


def _read(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InvalidArgumentError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return data


def _decode(path: Path) -> str:
    data = _read(path, _MAX_TEXT)
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is neither UTF-8 nor UTF-16 with a byte-order mark") from None


def _parse(text: str) -> yaml.Node | None:
    try:
        # JSON may be indented with tabs, which PyYAML refuses. A space keeps every position.
        node: yaml.Node | None = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return None  # The server says better what is wrong with it.
    return node


def _keys(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {_text(key): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _items(node: yaml.Node | None) -> list[yaml.Node | None]:
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _text(node: yaml.Node | None) -> str:
    return str(node.value).strip() if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null") else ""


def _renamed(file: v1.EngagementFile, old: yaml.Node | None, name: str) -> str:
    """Changes those characters alone. Written out again, a value might change its meaning, and an error its line."""
    if old is None or not _text(old):
        where = file.filename or "the engagement"
        raise InvalidArgumentError(f"{where} has no `name` to replace, or is not YAML; see `firebreak scope show`")
    return file.text[: old.start_mark.index] + json.dumps(name) + file.text[old.end_mark.index :]
