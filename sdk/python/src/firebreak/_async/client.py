"""Where a program starts."""

from __future__ import annotations

from typing import Self

from firebreak import _config
from firebreak._async.api import AsyncApi
from firebreak._async.engagements import AsyncEngagements
from firebreak._async.sandboxes import AsyncSandboxes
from firebreak._async.wire import Caller, Link


class AsyncFirebreak:
    """Calls one Firebreak, which it reaches at the first call. It is safe for concurrent use.

    Each argument that is left out comes from its variable, and failing that from the CLI's current context, which
    at first is the local `firebreak dev`.

    Args:
        context: One of `firebreak context list`, in place of the current one. FIREBREAK_CONTEXT.
        address: HOST:PORT, or several with commas, of which the first that answers is used. FIREBREAK_ADDR.
        token: FIREBREAK_TOKEN.
        ca: The PEM that signed the server's certificate, or its file. FIREBREAK_CA.
        tenant: The one that a platform token works in. FIREBREAK_TENANT.
        data_dir: That of a local dev. FIREBREAK_DATA_DIR, or else ~/.local/share/firebreak.
        patience_seconds: How long a call that is safe to repeat waits for a service to come back.
    """

    def __init__(
        self,
        *,
        context: str = "",
        address: str = "",
        token: str = "",
        ca: _config.StrPath = "",
        tenant: str = "",
        data_dir: _config.StrPath = "",
        patience_seconds: float = 60,
    ) -> None:
        self._link = Link(_config.find(address, token, ca, tenant, data_dir, context))
        self.api = AsyncApi(Caller(self._link, None, patience_seconds))
        """Every call of the API."""
        self.engagements = AsyncEngagements(self.api)
        self.sandboxes = AsyncSandboxes(self.api)

    async def close(self) -> None:
        """Disconnects. Sandboxes and commands go on."""
        await self._link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
