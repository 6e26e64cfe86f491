"""Commands in a sandbox."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from functools import partial
from typing import Self

from firebreak import errors, v1
from firebreak._async import runtime
from firebreak._async.api import AsyncApi
from firebreak._requests import CHUNK, build, duration, new_id
from firebreak.results import ExecResult, Output

_TERMINAL_CHUNK = 64 << 10
_CANCEL_SECONDS = 10
_PAUSE_POLL_SECONDS = 0.5
# A kill has no code or detail of its own, only this ending.
_KILLED = " has been killed"

_log = logging.getLogger("firebreak")


def command_spec(
    command: str | Sequence[str],
    env: Mapping[str, str] | None,
    cwd: str | None,
    user: str | None,
    timeout_seconds: float | None,
) -> v1.CommandSpec:
    argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    fields = {"argv": argv, "env": env, "directory": cwd, "user": user, "timeout": duration(timeout_seconds)}
    return build(v1.CommandSpec, fields)


class AsyncCommand:
    """A command, which runs with or without a client. As a context manager it is cancelled at the end."""

    def __init__(self, api: AsyncApi, info: v1.Command) -> None:
        self._api = api
        self.id, self.sandbox = info.id, info.sandbox
        self.info = info
        """As it was last seen."""
        self._stdin_offset: int | None = info.stdin_size

    def __repr__(self) -> str:
        return f"AsyncCommand({self.id!r})"

    async def refresh(self) -> v1.Command:
        self.info = (await self._api.get_command(sandbox=self.sandbox, id=self.id)).command
        return self.info

    async def output(self, *, stdout_offset: int = 0, stderr_offset: int = 0) -> AsyncGenerator[Output]:
        """Yields output until the command ends. After a cut it goes on, with no byte lost or repeated."""
        replies = self._api.caller.resumed(
            lambda: self._api.stream_command(
                sandbox=self.sandbox, id=self.id, stdout_offset=stdout_offset, stderr_offset=stderr_offset
            )
        )
        finished = None
        async with contextlib.aclosing(replies):
            async for reply in replies:
                if data := reply.stdout:
                    yield Output("stdout", stdout_offset, data)
                    stdout_offset += len(data)
                elif data := reply.stderr:
                    yield Output("stderr", stderr_offset, data)
                    stderr_offset += len(data)
                elif reply.HasField("finished"):
                    finished = reply.finished
        if finished is None:
            raise errors.AbortedError(f"the output of {self.id} ended before the command did", "StreamCommand")
        self.info = finished
        if finished.state == v1.CommandState.COMMAND_STATE_LOST:
            raise errors.CommandLostError(f"the command was lost: {finished.reason}", "StreamCommand")

    async def wait(self) -> ExecResult:
        """Returns once it has ended, with all of its output."""
        streams = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
        async with contextlib.aclosing(self.output()) as pieces:
            async for piece in pieces:
                streams[piece.stream].write(piece.data)
        return ExecResult(self.info, streams["stdout"].getvalue(), streams["stderr"].getvalue())

    async def write(self, data: str | bytes) -> None:
        """Feeds its open input. That is for one writer, and no byte is lost or repeated across a cut.

        A terminal may have several writers, so a write to one that is in doubt is not tried again.
        """
        for piece in self._pieces(data):
            await self._send(piece, close=False)

    async def close_stdin(self) -> None:
        """Ends its input. A terminal is hung up."""
        await self._send(b"", close=True)

    def _pieces(self, data: str | bytes) -> Iterator[bytes]:
        whole = data.encode() if isinstance(data, str) else data
        size = _TERMINAL_CHUNK if self.info.terminal else CHUNK
        return (whole[start : start + size] for start in range(0, len(whole), size))

    async def _send(self, data: bytes, *, close: bool) -> None:
        # If this fails or is interrupted, only the server knows how much it took.
        offset, self._stdin_offset = self._stdin_offset, None
        if self.info.terminal:
            offset = None
        elif offset is None:
            offset = (await self.refresh()).stdin_size
        await self._api.write_stdin(sandbox=self.sandbox, id=self.id, data=data, close=close, offset=offset)
        if offset is not None:
            self._stdin_offset = offset + len(data)

    async def feed(self, data: str | bytes) -> None:
        """Writes the whole of its input. It waits out a pause. It is no error if the command does not read it all."""
        try:
            for piece in self._pieces(data):
                await self._send_unpaused(piece, close=False)
            await self._send_unpaused(b"", close=True)
        except errors.FailedPreconditionError:
            if (await self.refresh()).state == v1.CommandState.COMMAND_STATE_RUNNING and self.info.stdin_open:
                raise

    async def _send_unpaused(self, data: bytes, *, close: bool) -> None:
        # An earlier try may have been taken before the pause, with its reply lost. The same offset makes that safe.
        if self._stdin_offset is None:
            self._stdin_offset = (await self.refresh()).stdin_size
        offset = self._stdin_offset
        while True:
            try:
                await self._send(data, close=close)
                return
            except errors.PausedError:
                await runtime.sleep(_PAUSE_POLL_SECONDS)
            self._stdin_offset = offset

    async def signal(self, number: int) -> None:
        """Signals its process group, by Linux's number."""
        await self._api.signal_command(sandbox=self.sandbox, id=self.id, signal=number)

    async def resize(self, columns: int, rows: int) -> None:
        size = build(v1.TerminalSize, {"columns": columns, "rows": rows})
        await self._api.resize_terminal(sandbox=self.sandbox, id=self.id, size=size)

    async def cancel(self) -> None:
        """Ends it, and all that it started."""
        self.info = (await self._api.cancel_command(sandbox=self.sandbox, id=self.id)).command

    async def abandon(self) -> None:
        """Is cancel for a caller that is on its way out: it raises nothing, and waits at most 10 seconds.

        If that fails, as in a paused sandbox, the command goes on, and the logger "firebreak" is told.
        """

        async def cancel() -> None:
            try:
                await _hurried(self._api).cancel_command(sandbox=self.sandbox, id=self.id)
            except errors.FirebreakError as error:
                if self.info.state == v1.CommandState.COMMAND_STATE_RUNNING:
                    _warn_of_survivor(self.id, self.sandbox, error)

        await self._api.caller.link.clean_ups.finish(cancel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.abandon()


async def start_command(
    api: AsyncApi,
    sandbox: str,
    spec: v1.CommandSpec,
    *,
    open_stdin: bool,
    terminal: v1.TerminalSize | None = None,
    request_id: str | None,
) -> AsyncCommand:
    """If the caller is interrupted, it asks again with the same id to learn which command that is, and cancels it."""
    request = partial(
        AsyncApi.start_command,
        sandbox=sandbox,
        spec=spec,
        open_stdin=open_stdin,
        terminal=terminal,
        request_id=request_id or new_id(),
    )

    async def undo() -> None:
        try:
            await AsyncCommand(api, (await request(_hurried(api))).command).abandon()
        except errors.FirebreakError as error:
            _warn_of_survivor("a command that was starting", sandbox, error)

    try:
        return AsyncCommand(api, (await request(api)).command)
    except errors.FirebreakError:
        raise
    except BaseException:
        await api.caller.link.clean_ups.finish(undo)
        raise


def _hurried(api: AsyncApi) -> AsyncApi:
    return api.with_options(timeout_seconds=_CANCEL_SECONDS, patience_seconds=0)


def _warn_of_survivor(command: str, sandbox: str, error: errors.FirebreakError) -> None:
    if not (isinstance(error, errors.NotFoundError) or error.message.endswith(_KILLED)):
        _log.warning("%s was not cancelled, and may go on in %s until its timeout: %s", command, sandbox, error)


class AsyncCommands:
    """The commands of one sandbox."""

    def __init__(self, api: AsyncApi, sandbox: str) -> None:
        self._api, self._sandbox = api, sandbox

    async def start(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout_seconds: float | None = None,
        open_stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        request_id: str | None = None,
    ) -> AsyncCommand:
        """Returns as soon as it is running. /bin/sh reads a string; no shell reads a list.

        `terminal` gives it one with these columns and rows. The timeout is 10 minutes by default. If the caller is
        interrupted before this returns, the command is cancelled.
        """
        return await start_command(
            self._api,
            self._sandbox,
            command_spec(command, env, cwd, user, timeout_seconds),
            open_stdin=open_stdin,
            terminal=build(v1.TerminalSize, {"columns": terminal[0], "rows": terminal[1]}) if terminal else None,
            request_id=request_id,
        )

    async def get(self, id: str) -> AsyncCommand:
        return AsyncCommand(self._api, (await self._api.get_command(sandbox=self._sandbox, id=id)).command)

    async def list(self, *, running_only: bool = False) -> AsyncGenerator[AsyncCommand]:
        """Yields those that the sandbox keeps, oldest first. A fork has those that were running in its parent."""
        async for info in self._api.list_commands_all(sandbox=self._sandbox, running_only=running_only):
            yield AsyncCommand(self._api, info)
