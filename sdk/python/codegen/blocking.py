"""Generates firebreak._sync from firebreak._async, so that the two cannot drift."""

from __future__ import annotations

import re

from codegen import HEADER

WRITTEN_TWICE = {"__init__.py", "runtime.py"}

_CHANGES = [
    (r"\A# Code generated .*\n", ""),
    (r"\basync (def|for|with)\b", r"\1"),
    (r"\bawait ", ""),
    (r"Async(?=[A-Z])", ""),
    (r"\b__a(enter|exit|iter|next)__\b", r"__\1__"),
    (r"\baclosing\b", "closing"),
    (r"\bfirebreak\._async\b", "firebreak._sync"),
]


def translate(name: str, text: str) -> str:
    for pattern, replacement in _CHANGES:
        text = re.sub(pattern, replacement, text)
    return HEADER.format(f" from _async/{name}") + text
