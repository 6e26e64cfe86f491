"""Makes requests from keyword arguments."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from firebreak.errors import InvalidArgumentError

M = TypeVar("M", bound=Message)

CHUNK = 256 << 10
"""The most data that one message carries."""


def new_id() -> str:
    return secrets.token_hex(16)


def duration(seconds: float | None) -> Duration | None:
    if seconds is None:
        return None
    try:
        value = Duration()
        value.FromNanoseconds(round(seconds * 1e9))
    except (OverflowError, ValueError):
        raise InvalidArgumentError(f"{seconds} is not a number of seconds that can be sent") from None
    return value


def build(kind: type[M], fields: Mapping[str, Any]) -> M:
    """Leaves out each field that is None."""
    request = kind()
    for name, value in fields.items():
        if value is None:
            continue
        # Protobuf would take text for a list of its letters.
        if isinstance(value, str) and hasattr(getattr(request, name), "extend"):
            raise InvalidArgumentError(f"{name} takes a list, not a string")
        try:
            request.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{name}: {error}") from None
    return request
