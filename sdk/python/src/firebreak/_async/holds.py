"""Traffic that waits for a person."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

from firebreak import v1
from firebreak._async.api import AsyncApi


class AsyncHolds:
    """The holds of one engagement."""

    def __init__(self, api: AsyncApi, engagement: str) -> None:
        self._api, self._engagement = api, engagement

    def list(self, *, all: bool = False) -> AsyncGenerator[v1.Hold]:
        """Yields those that are pending, and with `all` the last 256 that are not."""
        return self._api.list_holds_all(engagement=self._engagement, all=all)

    async def get(self, id: str) -> v1.Hold:
        return (await self._api.get_hold(id=id)).hold

    async def watch(self) -> AsyncGenerator[v1.Hold]:
        """Yields each pending hold, and each again when it changes. After a cut, the pending ones come again."""
        replies = self._api.caller.resumed(lambda: self._api.watch_holds(engagement=self._engagement))
        async with contextlib.aclosing(replies):
            async for reply in replies:
                yield reply.hold

    async def approve(
        self, id: str, *, match: str = "", count: int = 0, duration_seconds: float | None = None, note: str = ""
    ) -> v1.Hold:
        """Releases the request that it shows. Any of match, count and duration_seconds makes a grant for more."""
        reply = await self._api.approve_hold(
            id=id, match=match, count=count, duration_seconds=duration_seconds, note=note
        )
        return reply.hold

    async def deny(self, id: str, *, note: str = "") -> v1.Hold:
        return (await self._api.deny_hold(id=id, note=note)).hold
