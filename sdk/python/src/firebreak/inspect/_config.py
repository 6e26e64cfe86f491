"""What a task says about its sandbox."""

from __future__ import annotations

import os

from inspect_ai.util import SandboxEnvironmentConfigType
from pydantic import BaseModel, field_validator


class FirebreakConfig(BaseModel, frozen=True, extra="forbid"):
    """For a task that needs more than the path of an engagement file."""

    engagement: str | None = None
    """The path of an engagement file. With none, nothing is in scope."""
    template: str = "base"
    """What the default environment is made from."""
    user: str | None = None
    """Who runs its commands, and reads and writes its files. By default the template's, or else root."""
    directory: str | None = None
    """Where its relative paths start. It must exist. By default the template's, or else the user's home."""
    identity: str | None = None
    """Which of the engagement's credentials it has."""

    @field_validator("engagement")
    @classmethod
    def _from_here(cls, path: str | None) -> str | None:
        """Inspect is in a task's directory while it makes the task, and may not be later."""
        return os.path.abspath(path) if path else None


def config_of(given: SandboxEnvironmentConfigType | None) -> FirebreakConfig:
    if given is None or isinstance(given, str):
        return FirebreakConfig(engagement=given)
    if not isinstance(given, FirebreakConfig):
        raise TypeError(f"the sandbox firebreak takes a path or a FirebreakConfig, not a {type(given).__name__}")
    return given
