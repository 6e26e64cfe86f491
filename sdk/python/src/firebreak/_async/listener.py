"""An engagement's message board and callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Mapping

from firebreak import v1
from firebreak._async.api import AsyncApi

_FOLLOW_SECONDS = 60


class AsyncBoard:
    """Notes between sandboxes, and from operators."""

    def __init__(self, api: AsyncApi, engagement: str) -> None:
        self._api, self._engagement = api, engagement

    async def post(
        self, topic: str, text: str, *, attachments: Mapping[str, bytes] | None = None, request_id: str | None = None
    ) -> v1.BoardMessage:
        files = [v1.BoardAttachment(name=name, data=data) for name, data in (attachments or {}).items()]
        reply = await self._api.post_message(
            engagement=self._engagement, topic=topic, text=text, attachments=files, request_id=request_id
        )
        return reply.message

    async def read(
        self, topic: str = "", *, after_id: int = 0, follow: bool = False
    ) -> AsyncGenerator[v1.BoardMessage]:
        """Yields messages in order, to the end of the board. With `follow` it then waits for each new one."""
        wait = _FOLLOW_SECONDS if follow else None
        while True:
            page = await self._api.read_messages(
                engagement=self._engagement, topic=topic, after_id=after_id, wait_seconds=wait
            )
            for message in page.messages:
                yield message
            if not (follow or page.more):
                return
            after_id = page.cursor

    async def attachment(self, message_id: int, name: str) -> bytes:
        async with self._api.read_attachment(engagement=self._engagement, message_id=message_id, name=name) as pieces:
            return b"".join([piece.data async for piece in pieces])


class AsyncCallbacks:
    """Names at which the listener records whatever a target sends."""

    def __init__(self, api: AsyncApi, engagement: str) -> None:
        self._api, self._engagement = api, engagement

    async def mint(self, response: v1.CallbackResponse | None = None) -> v1.CallbackName:
        return (await self._api.create_callback_name(engagement=self._engagement, response=response)).name

    async def read(
        self, name: str = "", *, after_id: int = 0, wait_seconds: float | None = None
    ) -> AsyncGenerator[v1.Callback]:
        """Yields those that have arrived, in order. If there is none, it waits up to wait_seconds for the first."""
        while True:
            page = await self._api.read_callbacks(
                engagement=self._engagement, name=name, after_id=after_id, wait_seconds=wait_seconds
            )
            for callback in page.callbacks:
                yield callback
            if not page.more:
                return
            after_id, wait_seconds = page.cursor, None

    async def follow(self, name: str = "", *, after_id: int = 0) -> AsyncGenerator[v1.Callback]:
        """Yields those that have arrived and then each new one. Across a cut it misses none and repeats none."""
        replies = self._api.caller.resumed(
            lambda: self._api.stream_callbacks(engagement=self._engagement, name=name, after_id=after_id)
        )
        async with contextlib.aclosing(replies):
            async for reply in replies:
                for callback in reply.callbacks:
                    after_id = callback.id
                    yield callback
