"""The few things that blocking code does in its own way. _async/runtime.py has the same names."""

from __future__ import annotations

import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

P = ParamSpec("P")
T = TypeVar("T")

Source: TypeAlias = Iterable[T]
Metadata: TypeAlias = tuple[tuple[str, str], ...]

sleep = time.sleep


def offload(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return work(*args, **kwargs)


class Channel:
    def __init__(self, target: str, credentials: grpc.ChannelCredentials, options: Sequence[tuple[str, int]]) -> None:
        self.grpc: Any = grpc.secure_channel(target, credentials, options)

    def call(self, path: str, request: bytes, metadata: Metadata, timeout: float | None) -> bytes:
        reply: bytes = self.grpc.unary_unary(path)(request, metadata=metadata, timeout=timeout)
        return reply

    def close(self) -> None:
        self.grpc.close()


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
        self._failure: Exception | None = None
        self._made = threading.Event()
        if isinstance(requests, Message):
            method = channel.grpc.unary_stream(path)
            self._call = method(requests.SerializeToString(), metadata=metadata, timeout=timeout)
        else:
            self._call = channel.grpc.stream_stream(path)(self._send(requests), metadata=metadata, timeout=timeout)
        self._made.set()

    def _send(self, requests: Source[Message]) -> Iterator[bytes]:
        """Runs in a thread of gRPC's."""
        try:
            for request in requests:
                yield request.SerializeToString()
        except Exception as error:  # noqa: BLE001 - read raises it.
            self._made.wait()
            if not self._call.done():
                self._failure = error
                self._call.cancel()

    def read(self) -> bytes | None:
        try:
            reply: bytes | None = next(self._call, None)
        except grpc.RpcError:
            if self._failure:
                raise self._failure from None
            raise
        return reply

    def cancel(self) -> None:
        self._call.cancel()


class Tasks:
    """Work that runs beside the caller's."""

    def __init__(self) -> None:
        self._running: list[threading.Thread] = []
        self._lock = threading.Lock()

    def start(self, work: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        thread = threading.Thread(target=work, args=args, kwargs=kwargs, daemon=True)
        with self._lock:
            thread.start()
            self._running = [t for t in self._running if t.is_alive()] + [thread]

    def finish(self, work: Callable[[], None]) -> None:
        work()

    def wait(self) -> None:
        while running := [t for t in self._running if t.is_alive()]:
            running[0].join()


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def accept(listener: socket.socket) -> socket.socket:
    return listener.accept()[0]


def receive(connection: socket.socket, size: int) -> bytes:
    return connection.recv(size)


def send(connection: socket.socket, data: bytes) -> None:
    connection.sendall(data)


def run(argv: Sequence[str], stdin: bytes, cwd: Path, env: Mapping[str, str]) -> tuple[int, bytes, bytes]:
    done = subprocess.run(argv, input=stdin, capture_output=True, cwd=cwd, env=env, check=False)
    return done.returncode, done.stdout, done.stderr
