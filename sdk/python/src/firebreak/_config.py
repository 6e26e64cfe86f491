"""Finds a Firebreak, as the CLI does."""

from __future__ import annotations

import ipaddress
import json
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from firebreak import _contexts
from firebreak.errors import ConfigurationError

StrPath = str | os.PathLike[str]

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):\d{1,5}", re.ASCII)
_HEADER_VALUE = re.compile(r"[!-~]*")


@dataclass(frozen=True)
class Config:
    addresses: tuple[str, ...]
    token: str = field(repr=False)
    ca: str = field(repr=False)
    """In PEM. Empty means the system's."""
    tenant: str
    context: str = field(default="", compare=False)
    """The one that it came from, unless an address was given."""

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        bearer = ("authorization", "Bearer " + self.token)
        return (bearer, ("firebreak-tenant", self.tenant)) if self.tenant else (bearer,)

    def credentials(self) -> grpc.ChannelCredentials:
        if self.ca:
            return grpc.ssl_channel_credentials(self.ca.encode())
        system = ssl.get_default_verify_paths().cafile
        return grpc.ssl_channel_credentials(Path(system).read_bytes() if system else None)

    def environment(self) -> dict[str, str]:
        """The variables that lead the CLI to the same place."""
        return {
            "FIREBREAK_ADDR": ",".join(self.addresses),
            "FIREBREAK_TOKEN": self.token,
            "FIREBREAK_CA": self.ca,
            "FIREBREAK_TENANT": self.tenant,
            "FIREBREAK_DATA_DIR": os.devnull,  # Or a local dev's CA would stand in for the system's.
        }


def default_data_dir() -> Path:
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(os.environ.get("FIREBREAK_DATA_DIR") or Path(shared, "firebreak"))


def find(address: str, token: str, ca: StrPath, tenant: str, data_dir: StrPath, context: str = "") -> Config:
    """Takes each empty part from its variable, and failing that from a context or the data directory of a dev."""
    arguments = _contexts.Settings(context, os.fspath(data_dir), address, token, os.fspath(ca), tenant)
    env = _contexts.variables()
    chosen = _contexts.choose(arguments, env)
    context = "" if address or (env.address and not context) else chosen.context
    address, token, ca, tenant = chosen.address, chosen.token, chosen.ca, chosen.tenant
    if chosen.context in ("", _contexts.DEV) and not (address and token and ca):
        try:
            local = _read_local(Path(data_dir or default_data_dir()))
            address, token, ca = address or local["address"], token or local["token"], ca or local["ca"]
        except ConfigurationError:
            if not (address and token):
                raise

    config = Config(tuple(a.strip() for a in address.split(",")), token.strip(), _read_ca(ca), tenant, context)
    for each in config.addresses:
        if not _ADDRESS.fullmatch(each):
            raise ConfigurationError(f"the address {each!r} is not HOST:PORT")
    for name, value in ("token", config.token), ("tenant", config.tenant):
        if not _HEADER_VALUE.fullmatch(value):
            raise ConfigurationError(f"the {name} has a space, or a character that is not printable ASCII")
    return config


def _read_local(directory: Path) -> dict[str, str]:
    path = directory / "client.json"
    try:
        local = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ConfigurationError(
            f"no Firebreak found in {directory}; start `firebreak dev`, "
            "or set FIREBREAK_ADDR, FIREBREAK_TOKEN and FIREBREAK_CA"
        ) from None
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"reading {path}: {error}") from None
    if not isinstance(local, dict):
        raise ConfigurationError(f"reading {path}: it is not a JSON object")
    return {key: str(local.get(key) or "") for key in ("address", "token", "ca")}


def _read_ca(ca: str) -> str:
    if not ca:
        return ""
    if "-----BEGIN" not in ca:
        try:
            ca = Path(ca).read_text("ascii", errors="ignore")
        except OSError as error:
            raise ConfigurationError(f"reading the CA: {error}") from None
    if "-----BEGIN CERTIFICATE" not in ca:
        raise ConfigurationError("the CA holds no PEM certificate")
    return ca


def channel_options(address: str) -> list[tuple[str, int]]:
    host = address.rpartition(":")[0].strip("[]")
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    return [
        ("grpc.enable_http_proxy", int(not local)),
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 30_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        ("grpc.max_receive_message_length", 16 << 20),
        ("grpc.max_metadata_size", 1 << 20),  # An error may list every mistake in an engagement file.
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.use_local_subchannel_pool", 1),
    ]
