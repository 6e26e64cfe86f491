"""The sandbox provider "firebreak" for Inspect, which finds it by entry point. It needs the extra `inspect`."""

from firebreak.inspect._config import FirebreakConfig
from firebreak.inspect._provider import FirebreakSandboxEnvironment

__all__ = ["FirebreakConfig", "FirebreakSandboxEnvironment"]
