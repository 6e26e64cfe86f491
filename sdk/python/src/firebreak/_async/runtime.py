"""The few things that asyncio does in its own way. _sync/runtime.py has the same names."""

from __future__ import annotations

import asyncio
import socket
import subprocess
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

import grpc
import grpc.aio
from google.protobuf.message import Message

from firebreak._sync import runtime as blocking
from firebreak.errors import CallCancelledError

P = ParamSpec("P")
T = TypeVar("T")

Source: TypeAlias = Iterable[T] | AsyncIterable[T]
Metadata: TypeAlias = tuple[tuple[str, str], ...]

sleep = asyncio.sleep


async def offload(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs work on the local disk without holding up the loop."""
    return await asyncio.to_thread(work, *args, **kwargs)


class Channel:
    def __init__(self, target: str, credentials: grpc.ChannelCredentials, options: Sequence[tuple[str, int]]) -> None:
        self.grpc: Any = grpc.aio.secure_channel(target, credentials, options)
        self.blocking = blocking.Channel(target, credentials, options)  # It connects only if it is used.

    async def call(self, path: str, request: bytes, metadata: Metadata, timeout: float | None) -> bytes:
        call = self.grpc.unary_unary(path)(request, metadata=metadata, timeout=timeout)
        reply: asyncio.Future[bytes] = asyncio.ensure_future(call)
        try:
            # gRPC would swallow a cancellation and raise a new one, which AnyIO's scopes do not know for their own.
            return await asyncio.shield(reply)
        finally:
            reply.cancel()
            call.cancel()

    async def close(self) -> None:
        try:
            await self.grpc.close()
        finally:
            await offload(self.blocking.close)


class Call:
    """A streaming call. If its requests raise, it is cancelled rather than ended, and read raises the same."""

    def __init__(
        self,
        channel: Channel,
        path: str,
        requests: Message | Source[Message],
        metadata: Metadata,
        timeout: float | None,
    ) -> None:
        self._call: _Download | _Upload
        if isinstance(requests, Message):
            method = channel.grpc.unary_stream(path)
            self._call = _Download(method(requests.SerializeToString(), metadata=metadata, timeout=timeout))
        else:
            self._call = _Upload(channel, path, requests, metadata, timeout)

    async def read(self) -> bytes | None:
        return await self._call.read()

    def cancel(self) -> None:
        self._call.cancel()


class _Download:
    def __init__(self, call: Any) -> None:
        self._call, self._replies = call, aiter(call)

    async def read(self) -> bytes | None:
        try:
            reply: bytes | None = await anext(self._replies, None)
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise CallCancelledError("the stream was closed") from None
        return reply

    def cancel(self) -> None:
        self._call.cancel()


class _Upload:
    """A call that takes a stream, made in threads.

    If a server refuses during a write, grpc.aio puts INTERNAL in place of its status (grpc/grpc#36066). That would
    lose both the cause and whether to try again.
    """

    def __init__(
        self, channel: Channel, path: str, requests: Source[Message], metadata: Metadata, timeout: float | None
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._reader = ThreadPoolExecutor(1, "firebreak")
        self._puller: asyncio.Task[Any] | None = None
        self._cancelled = False
        pulled = self._pull(aiter(requests)) if isinstance(requests, AsyncIterable) else requests
        self._call = blocking.Call(channel.blocking, path, pulled, metadata, timeout)

    def _pull(self, requests: AsyncIterator[Message]) -> Iterator[Message]:
        async def one() -> Message | None:
            self._puller = asyncio.current_task()
            return None if self._cancelled else await anext(requests, None)

        while not self._cancelled:
            request = asyncio.run_coroutine_threadsafe(one(), self._loop).result()
            if request is None:
                return
            yield request

    async def read(self) -> bytes | None:
        return await self._loop.run_in_executor(self._reader, self._call.read)

    def cancel(self) -> None:
        self._call.cancel()  # First, or the end of the requests would be taken for a whole upload.
        self._cancelled = True
        if self._puller:
            self._puller.cancel()
        self._reader.shutdown(wait=False)


class Tasks:
    """Work that runs beside the caller's."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Callable[P, Coroutine[Any, Any, None]], *args: P.args, **kwargs: P.kwargs) -> None:
        self._keep(work(*args, **kwargs))

    async def finish(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs a clean-up, which goes on even if the caller is cancelled."""
        await asyncio.shield(self._keep(work()))

    def _keep(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def wait(self) -> None:
        while running := [task for task in self._running if not task.done()]:
            await asyncio.wait(running)


def listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setblocking(False)
    return listener


async def accept(listener: socket.socket) -> socket.socket:
    return (await asyncio.get_running_loop().sock_accept(listener))[0]


async def receive(connection: socket.socket, size: int) -> bytes:
    return await asyncio.get_running_loop().sock_recv(connection, size)


async def send(connection: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, data)


async def run(argv: Sequence[str], stdin: bytes, cwd: Path, env: Mapping[str, str]) -> tuple[int, bytes, bytes]:
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env=env)
    try:
        stdout, stderr = await process.communicate(stdin)
    finally:
        if process.returncode is None:
            process.kill()
    return await process.wait(), stdout, stderr
