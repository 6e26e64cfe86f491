"""Reads the CLI's contexts, and chooses among them by the rules of cmd/firebreak/internal/contexts."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from firebreak.errors import ConfigurationError

DEV = "dev"
"""The local `firebreak dev`, which is never stored."""

_VERSION = 1
_MAX_FILE = 32 << 20


@dataclass(frozen=True, repr=False)
class Settings:
    """What the arguments, the variables or a context say of where to call."""

    context: str = ""
    data_dir: str = ""
    address: str = ""
    token: str = ""
    ca: str = ""
    tenant: str = ""

    def over(self, other: Settings) -> Settings:
        return replace(other, **{name: value for name, value in vars(self).items() if value})

    def cluster(self) -> str:
        return self.context or (DEV if self.data_dir else "")


def variables() -> Settings:
    names = "CONTEXT", "DATA_DIR", "ADDR", "TOKEN", "CA", "TENANT"
    return Settings(*(os.environ.get("FIREBREAK_" + name, "") for name in names))


def choose(arguments: Settings, env: Settings) -> Settings:
    """Puts arguments before variables, and those before the current context. `context` is the one that it used.

    A context's token goes to its own address alone, and any other only to a cluster that is named with it.
    """
    name = arguments.cluster()
    if name != DEV and arguments.data_dir:
        raise ConfigurationError("data_dir is for the local dev, and context names another cluster; give one of them")
    if arguments.context and arguments.address:
        raise ConfigurationError("context and address each name a cluster; give one of them")
    if (name and env.cluster() not in ("", name)) or (arguments.context and env.address):
        env = Settings()  # They are about another cluster.
    token_is_placed = name or env.cluster() if arguments.token else env.cluster()
    name, given = name or env.cluster(), arguments.over(env)
    if given.address and given.token:
        return replace(given, context="")
    if name != DEV:
        current, contexts = _load()
        name = name or current
    if name == DEV:
        return replace(given, context=DEV)

    stored = contexts.get(name)
    if stored is None:
        raise ConfigurationError(f"no context {name[:80]!r}; see `firebreak context list`")
    if given.address not in ("", stored.address):
        raise ConfigurationError(
            f"{given.address[:80]!r} is not the address of the context {name}, whose token goes nowhere else; "
            "give a token too"
        )
    if given.token and not token_is_placed:
        raise ConfigurationError(
            f"the token may not be for the context {name}; say which cluster it is for, "
            f"with FIREBREAK_CONTEXT={name}, FIREBREAK_CONTEXT=dev or FIREBREAK_ADDR"
        )
    if not (given.token or stored.token):
        raise ConfigurationError(
            f"the context {name} has no token; give it one with `firebreak context set {name} --token-file FILE`"
        )
    return replace(given.over(stored), context=name)


def _load() -> tuple[str, dict[str, Settings]]:
    """Returns the name of the current context, and all of them."""
    path = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "firebreak", "contexts.json")
    if not path.is_absolute():
        return DEV, {}
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise ConfigurationError(f"{path} holds tokens, and others can read or change it; `chmod 600` it")
            stored = json.loads(file.read(_MAX_FILE))
        if stored["version"] != _VERSION:
            raise ConfigurationError(f"{path} has version {stored['version']}, and this SDK knows only {_VERSION}")
        contexts = {
            name: Settings(**{key: str(context.get(key) or "") for key in ("address", "token", "ca", "tenant")})
            for name, context in stored["contexts"].items()
        }
        return str(stored.get("current") or DEV), contexts
    except FileNotFoundError:
        return DEV, {}
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"reading {path}: {error}; mend it or remove it") from None
    except (AttributeError, KeyError, TypeError):
        raise ConfigurationError(f"{path} lacks its version or its contexts; mend it or remove it") from None
