"""Sandboxes, and the VMs of replicas."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from functools import partial
from typing import Self

from firebreak import _status, errors, v1
from firebreak._async.api import AsyncApi
from firebreak._async.commands import AsyncCommand, AsyncCommands, command_spec, start_command
from firebreak._async.files import AsyncFilesystem
from firebreak._async.ports import AsyncForward
from firebreak._async.wire import AsyncStream
from firebreak._requests import CHUNK, new_id
from firebreak.results import ExecResult

_DAY = 24 * 60 * 60


class AsyncMachine:
    """What can be done inside a VM, a sandbox's or a replica's."""

    def __init__(self, api: AsyncApi, id: str) -> None:
        self._api = api
        self.id = id
        self.commands = AsyncCommands(api, id)
        self.filesystem = AsyncFilesystem(api, id)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout_seconds: float | None = None,
        request_id: str | None = None,
    ) -> ExecResult:
        """Runs a command once, and returns all of its output and what the proxy stopped meanwhile.

        /bin/sh reads a string; no shell reads a list. The timeout is 10 minutes by default. A command that fails
        or times out raises nothing: see the result. If the caller is interrupted, the command is cancelled.
        """
        spec = command_spec(command, env, cwd, user, timeout_seconds)
        data = stdin.encode() if isinstance(stdin, str) else stdin
        streamed = len(data) > CHUNK
        if not streamed:
            spec.stdin = data
        started = await start_command(self._api, self.id, spec, open_stdin=streamed, request_id=request_id)
        try:
            if streamed:  # The host keeps the output meanwhile, so this cannot deadlock.
                await started.feed(data[started.info.stdin_size :])
            return await started.wait()
        except BaseException:
            await started.abandon()
            raise

    async def terminal(
        self,
        command: str | Sequence[str] = "command -v bash >/dev/null && exec bash -l; exec sh -l",
        *,
        columns: int = 80,
        rows: int = 24,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout_seconds: float = _DAY,
    ) -> AsyncCommand:
        """Starts a shell, or another command, on a terminal. What is typed and shown goes into the evidence."""
        return await self.commands.start(
            command, env=env, cwd=cwd, user=user, timeout_seconds=timeout_seconds, terminal=(columns, rows)
        )

    def forward(self, port: int, *, local_port: int = 0, local_host: str = "127.0.0.1") -> AsyncForward:
        """Makes a TCP port of the guest's reachable here, at any free port by default."""
        return AsyncForward(self._api, self.id, port, local_host, local_port)


class AsyncSandbox(AsyncMachine):
    """A microVM in which an agent's tools run. As a context manager it is deleted at the end."""

    def __init__(self, api: AsyncApi, info: v1.Sandbox) -> None:
        super().__init__(api, info.id)
        self.info = info
        """As it was last seen."""

    async def refresh(self) -> v1.Sandbox:
        self.info = (await self._api.get_sandbox(id=self.id)).sandbox
        return self.info

    async def fork(
        self,
        count: int = 1,
        *,
        ttl_seconds: float | None = None,
        persistent: bool = False,
        metadata: Mapping[str, str] | None = None,
        with_replicas: bool = False,
        identity: str | None = None,
        keep_identity: bool = False,
        capture: bool = False,
        placement: v1.Placement | None = None,
        request_id: str | None = None,
    ) -> list[AsyncSandbox]:
        """Returns running copies. They inherit none of these arguments. If some are not made, see ForkError."""
        request = partial(
            self._api.fork_sandbox,
            sandbox=self.id,
            count=count,
            ttl_seconds=ttl_seconds,
            persistent=persistent,
            metadata=metadata,
            with_replicas=with_replicas,
            identity=identity,
            keep_identity=keep_identity,
            capture=capture,
            placement=placement,
            request_id=request_id or new_id(),
        )
        return await _gather_children(self._api, count, request)

    async def snapshot(self, name: str = "", *, durable: bool = False, request_id: str | None = None) -> v1.Snapshot:
        reply = await self._api.create_snapshot(sandbox=self.id, name=name, durable=durable, request_id=request_id)
        return reply.snapshot

    async def roll_back(self, snapshot: str, *, cold: bool = False) -> None:
        """Takes the memory and disk of a snapshot, by its id or name."""
        self.info = (await self._api.roll_back_sandbox(id=self.id, snapshot=snapshot, cold=cold)).sandbox

    async def hibernate(self) -> None:
        self.info = (await self._api.hibernate_sandbox(id=self.id)).sandbox

    async def wake(self, *, cold: bool = False) -> None:
        self.info = (await self._api.wake_sandbox(id=self.id, cold=cold)).sandbox

    async def extend(self, ttl_seconds: float) -> None:
        """Gives it at least this long from now."""
        self.info = (await self._api.extend_sandbox(id=self.id, ttl_seconds=ttl_seconds)).sandbox

    async def delete(self) -> None:
        """Returns once its VM and disk are gone. It is no error if they already were."""
        patience = self._api.caller.patience()
        once = self._api.with_options(patience_seconds=0)
        with contextlib.suppress(errors.NotFoundError):
            while True:
                try:
                    await once.delete_sandbox(id=self.id)
                    return
                except errors.FirebreakError as error:
                    await patience.bear(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._api.caller.link.clean_ups.finish(self.delete)


async def _gather_children(
    api: AsyncApi, count: int, request: Callable[[], AsyncStream[v1.ForkSandboxResponse]]
) -> list[AsyncSandbox]:
    """Asks again after a cut. The request has one id, so no child is made twice or missed."""
    ready: dict[int, AsyncSandbox] = {}
    failures: dict[int, errors.FirebreakError] = {}
    cause: errors.FirebreakError = errors.AbortedError("the fork ended without it", "ForkSandbox")
    patience = api.caller.patience()
    while True:
        try:
            async with request() as stream:
                async for reply in stream:
                    if reply.HasField("failure"):
                        failures[reply.index] = _status.from_code(
                            reply.failure.code, reply.failure.message, "ForkSandbox"
                        )
                    elif reply.index not in ready:
                        ready[reply.index] = AsyncSandbox(api, reply.sandbox)
                        patience.renew()
            break
        except errors.FirebreakError as error:
            try:
                await patience.bear(error)
            except errors.FirebreakError:
                if not ready:
                    raise
                cause = error
                break
    children = [ready[index] for index in sorted(ready)]
    if len(children) < count:
        raise errors.ForkError(children, {i: failures.get(i, cause) for i in range(count) if i not in ready})
    return children


class AsyncSandboxes:
    """Makes and finds sandboxes."""

    def __init__(self, api: AsyncApi) -> None:
        self._api = api

    async def create(
        self,
        engagement: str,
        *,
        template: str | None = None,
        snapshot: str | None = None,
        cold: bool = False,
        ttl_seconds: float | None = None,
        persistent: bool = False,
        metadata: Mapping[str, str] | None = None,
        branch: str | None = None,
        identity: str | None = None,
        capture: bool = False,
        placement: v1.Placement | None = None,
        request_id: str | None = None,
    ) -> AsyncSandbox:
        """Returns once it can run commands. By default it is made from "base", and lives for 15 minutes."""
        reply = await self._api.create_sandbox(
            engagement=engagement,
            template=template,
            snapshot=snapshot,
            cold=cold,
            ttl_seconds=ttl_seconds,
            persistent=persistent,
            metadata=metadata,
            branch=branch,
            identity=identity,
            capture=capture,
            placement=placement,
            request_id=request_id,
        )
        return AsyncSandbox(self._api, reply.sandbox)

    async def get(self, id: str) -> AsyncSandbox:
        return AsyncSandbox(self._api, (await self._api.get_sandbox(id=id)).sandbox)

    async def list(
        self, engagement: str | None = None, *, metadata: Mapping[str, str] | None = None
    ) -> AsyncGenerator[AsyncSandbox]:
        """Yields those that have all of the metadata."""
        async for info in self._api.list_sandboxes_all(engagement=engagement, metadata=metadata):
            yield AsyncSandbox(self._api, info)
