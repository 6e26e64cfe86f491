"""Reaches a scheduler, and repeats the calls that are safe to repeat."""

from __future__ import annotations

import random
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import grpc
from google.protobuf.message import Message

from firebreak import _config, _status, errors
from firebreak._async import runtime

M = TypeVar("M", bound=Message)

_HEALTH = "/grpc.health.v1.Health/Check"
_PROBE_SECONDS = 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# A stream that has lasted this long has worked, even if it had nothing to say.
_SETTLED_SECONDS = 10


class Link:
    """The channels to one Firebreak."""

    def __init__(self, config: _config.Config) -> None:
        self.config = config
        self.reached = False
        self.clean_ups = runtime.Tasks()
        self._channels: dict[str, runtime.Channel] = {}
        self._current: runtime.Channel | None = None
        self._closed = False

    async def channel(self) -> runtime.Channel:
        """Finds the first address to answer. Asking first tells a call that was never sent from one in doubt."""
        if self._closed:
            raise errors.CallCancelledError("the client is closed")
        if current := self._current:
            return current
        problems = []
        for address in self.config.addresses:
            if address not in self._channels:
                made = runtime.Channel(f"dns:///{address}", self.config.credentials(), _config.channel_options(address))
                self._channels.setdefault(address, made)
            channel = self._channels[address]
            try:
                await channel.call(_HEALTH, b"", (), _PROBE_SECONDS)
            except grpc.RpcError as failure:
                error = _status.from_rpc(failure, _HEALTH)
                if isinstance(error, errors.UnavailableError | errors.DeadlineExceededError):
                    problems.append(f"{address}: {error}")
                    continue
            self._current, self.reached = channel, True
            return channel
        raise errors.UnreachableError("no scheduler answered; is Firebreak running? " + "; ".join(problems))

    def failed(self, failure: grpc.RpcError, path: str) -> errors.FirebreakError:
        error = _status.from_rpc(failure, path)
        if isinstance(error, errors.UnavailableError):
            self._current = None
        return error

    async def close(self) -> None:
        await self.clean_ups.wait()
        self._closed = True
        for channel in list(self._channels.values()):
            await channel.close()


class Patience:
    """Decides whether one piece of work is tried again."""

    def __init__(self, link: Link, seconds: float) -> None:
        self._link, self._seconds = link, seconds
        self.renew()

    def renew(self) -> None:
        """Says that the work has got further."""
        self._since: float | None = None
        self._pause = _SHORTEST_PAUSE

    async def bear(self, error: errors.FirebreakError, *, repeatable: bool = True) -> None:
        """Returns when it is time for the next try, or else raises the error."""
        if isinstance(error, errors.UnreachableError):
            passing = self._link.reached  # A wrong address is told at once.
        else:
            in_doubt = isinstance(error, errors.UnavailableError)
            passing = isinstance(error, errors.RateLimitedError) or (in_doubt and repeatable)
        if self._since is None:
            self._since = time.monotonic()
        if not passing or time.monotonic() - self._since >= self._seconds:
            raise error
        await runtime.sleep(self._pause * random.uniform(0.5, 1))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


class AsyncStream(Generic[M]):
    """The replies of one streaming call, which is made at the first read and tried once. Closing cancels it."""

    def __init__(self, caller: Caller, path: str, requests: Message | runtime.Source[Message], reply: type[M]) -> None:
        self._caller, self._path, self._requests, self._reply = caller, path, requests, reply
        self._call: runtime.Call | None = None
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> M:
        link = self._caller.link
        if self._call is None and not self._closed:
            channel = await link.channel()
            self._call = runtime.Call(channel, self._path, self._requests, link.config.metadata, self._caller.timeout)
        data = None
        try:
            if self._call and not self._closed:
                data = await self._call.read()
        except grpc.RpcError as failure:
            raise link.failed(failure, self._path) from None
        finally:
            if data is None:
                self.close()
        if data is None:
            raise StopAsyncIteration
        return self._reply.FromString(data)

    def close(self) -> None:
        self._closed = True
        if self._call:
            self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class Caller:
    """Makes calls on a link, with one timeout and one patience."""

    link: Link
    timeout: float | None
    patience_seconds: float

    def patience(self) -> Patience:
        return Patience(self.link, self.patience_seconds)

    async def unary(self, path: str, request: Message, reply: type[M], *, repeatable: bool) -> M:
        data, patience = request.SerializeToString(), self.patience()
        while True:
            try:
                channel = await self.link.channel()
                return reply.FromString(await channel.call(path, data, self.link.config.metadata, self.timeout))
            except errors.UnreachableError as unreachable:
                error: errors.FirebreakError = unreachable
            except grpc.RpcError as failure:
                error = self.link.failed(failure, path)
            await patience.bear(error, repeatable=repeatable)

    async def pages(self, path: str, request: Any, reply: type[M]) -> AsyncGenerator[M]:
        while True:
            page: Any = await self.unary(path, request, reply, repeatable=True)
            request.page_token = page.next_page_token
            yield page
            if not request.page_token:
                return

    def stream(self, path: str, requests: Message | runtime.Source[Message], reply: type[M]) -> AsyncStream[M]:
        return AsyncStream(self, path, requests, reply)

    async def upload(self, path: str, requests: runtime.Source[Message], reply: type[M]) -> M:
        """Makes a call that takes a stream and gives one reply."""
        async with self.stream(path, requests, reply) as stream:
            replies = [each async for each in stream]
        if not replies:
            raise errors.FirebreakError(f"{path} ended without a reply")
        return replies[0]

    async def resumed(self, reopen: Callable[[], AsyncStream[M]]) -> AsyncGenerator[M]:
        """Yields a stream's replies. After a cut it calls reopen again, which must ask only for what is missing."""
        patience = self.patience()
        while True:
            opened = time.monotonic()
            try:
                async with reopen() as stream:
                    async for reply in stream:
                        patience.renew()
                        yield reply
                return
            except errors.FirebreakError as error:
                if time.monotonic() - opened > _SETTLED_SECONDS and not isinstance(error, errors.UnreachableError):
                    patience.renew()
                await patience.bear(error)
