"""Forwards a local port into a sandbox."""

from __future__ import annotations

import contextlib
import logging
import socket
import struct
from collections.abc import AsyncGenerator
from typing import Self

from firebreak import errors, v1
from firebreak._async import runtime
from firebreak._async.api import AsyncApi
from firebreak._async.wire import AsyncStream
from firebreak._requests import CHUNK

MAX_CONNECTIONS = 256

_log = logging.getLogger("firebreak")


class AsyncForward:
    """Listens on `host` and `port`, and joins each connection to a port in a sandbox, until it is closed.

    A connection that fails is reset, and the reason goes to the logger "firebreak".
    """

    def __init__(self, api: AsyncApi, sandbox: str, guest_port: int, host: str, port: int) -> None:
        if not 0 < guest_port < 65536:
            raise errors.InvalidArgumentError(f"the port is {guest_port}; it must be from 1 to 65535")
        self._api, self._header = api, v1.ConnectPortHeader(sandbox=sandbox, port=guest_port)
        self._listener = runtime.listen(host, port)
        self.host: str = self._listener.getsockname()[0]
        self.port: int = self._listener.getsockname()[1]
        self._open: dict[socket.socket, AsyncStream[v1.ConnectPortResponse]] = {}
        self._closed = False
        self._accepting, self._joins = runtime.Tasks(), runtime.Tasks()
        self._accepting.start(self._accept)

    async def _accept(self) -> None:
        while not self._closed:
            try:
                local = await runtime.accept(self._listener)
            except OSError as error:
                _log.warning("accepting on port %d: %s", self.port, error)
                await runtime.sleep(0.1)
                continue
            if self._closed or len(self._open) >= MAX_CONNECTIONS:
                _reset(local)
                local.close()
                continue
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open[local] = self._api.connect_port(self._requests(local))
            self._joins.start(self._join, local)

    async def _requests(self, local: socket.socket) -> AsyncGenerator[v1.ConnectPortRequest]:
        yield v1.ConnectPortRequest(header=self._header)
        while data := await runtime.receive(local, CHUNK):
            yield v1.ConnectPortRequest(data=data)

    async def _join(self, local: socket.socket) -> None:
        try:
            async with self._open[local] as stream:
                async for reply in stream:
                    if reply.closed:
                        local.shutdown(socket.SHUT_WR)
                    elif reply.data:
                        await runtime.send(local, reply.data)
        except (errors.FirebreakError, OSError) as error:
            _reset(local)
            if not self._closed:
                _log.warning("forwarding to port %d of %s: %s", self._header.port, self._header.sandbox, error)
        finally:
            del self._open[local]
            with contextlib.suppress(OSError):
                local.shutdown(socket.SHUT_RD)  # Wakes its reader, and tells the peer nothing.
            try:
                await runtime.sleep(0)  # The reader lets go of the descriptor before that is used again.
            finally:
                local.close()

    async def close(self) -> None:
        """Stops listening, and cuts the connections that are open."""
        if self._closed:
            return
        self._closed = True
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        with contextlib.suppress(OSError):  # The one way to wake accept on every system.
            socket.create_connection((host, self.port), timeout=1).close()
        await self._accepting.wait()
        self._listener.close()
        for local, stream in list(self._open.items()):
            stream.close()
            with contextlib.suppress(OSError):
                _reset(local)
                local.shutdown(socket.SHUT_RDWR)
        await self._joins.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._api.caller.link.clean_ups.finish(self.close)


def _reset(local: socket.socket) -> None:
    """Makes its close a reset, so that part of an answer is not taken for the whole."""
    with contextlib.suppress(OSError):
        local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
