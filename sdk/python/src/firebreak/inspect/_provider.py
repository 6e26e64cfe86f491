"""Inspect's interface, on Firebreak's client."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import posixpath
import re
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any, Literal, overload

import anyio
from inspect_ai.tool import ToolError
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandboxenv,
)

import firebreak
from firebreak import AsyncEngagement, AsyncFirebreak, AsyncMachine, AsyncSandbox, errors, v1
from firebreak._status import GUEST
from firebreak._text import plain
from firebreak.inspect._config import FirebreakConfig, config_of
from firebreak.inspect._samples import PREFIX, Sample, engagement_name, open_samples, own_prefix, run

_TRIES = 3
_TEMPLATE_GONE = re.compile(r'template "img-[0-9a-f]{32}"')
_FIRST_WAIT_SECONDS = 10
_LONGEST = 30 * 24 * 60 * 60
_ENDED = (v1.EngagementState.ENGAGEMENT_STATE_CLOSING, v1.EngagementState.ENGAGEMENT_STATE_CLOSED)

_log = logging.getLogger("firebreak")


class GuestFileError(ToolError, OSError):
    """What the guest would not do with a file. Inspect shows a ToolError to the model, and ends no sample for it."""


@sandboxenv(name="firebreak")
class FirebreakSandboxEnvironment(SandboxEnvironment):
    """A sample's sandbox, or one of its replicas. A solver or scorer may use `engagement` for all the rest."""

    def __init__(self, engagement: AsyncEngagement, place: AsyncSandbox | str, user: str, directory: str) -> None:
        super().__init__()
        self.engagement = engagement
        self._place, self._user, self._directory = place, user, directory

    async def machine(self) -> AsyncMachine:
        """Returns its VM. A replica has another after each reset."""
        return await self.engagement.replicas.machine(self._place) if isinstance(self._place, str) else self._place

    @classmethod
    def config_files(cls) -> list[str]:
        return ["firebreak.yaml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> FirebreakConfig:
        return FirebreakConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Fails before any sample if Firebreak or the template is missing."""
        async with run.connect() as client:
            await client.api.get_template(name=config_of(config).template)
            run.context = client.api.caller.link.config.context

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """A built template goes with the last engagement to name it, which may close just as this one opens."""
        settings, sample_id = config_of(config), metadata.get("__sample_id__", "")
        for _ in range(_TRIES - 1):
            try:
                return await cls._try(settings, task_name, sample_id)
            except (errors.FailedPreconditionError, errors.NotFoundError) as error:
                if not _TEMPLATE_GONE.search(error.message):
                    raise
        return await cls._try(settings, task_name, sample_id)

    @classmethod
    async def _try(cls, settings: FirebreakConfig, task: str, sample_id: object) -> dict[str, SandboxEnvironment]:
        sample = Sample(engagement_name(task, sample_id))
        try:
            return await cls._start(sample.client, await sample.open(settings.engagement), settings, task, sample_id)
        except BaseException:
            with contextlib.suppress(errors.FirebreakError):
                await sample.close()
            raise

    @classmethod
    async def _start(
        cls, client: AsyncFirebreak, engagement: AsyncEngagement, settings: FirebreakConfig, task: str, sample: object
    ) -> dict[str, SandboxEnvironment]:
        terms = engagement.info
        ttl = min(terms.expire_time.seconds - time.time(), terms.caps.ttl.seconds or _LONGEST, _LONGEST)
        sandbox = await client.sandboxes.create(
            engagement.name,
            template=settings.template,
            identity=settings.identity,
            ttl_seconds=max(1, int(ttl)),
            metadata={"inspect.task": task[:256], "inspect.sample": str(sample)[:256]},
        )
        if settings.directory:
            await sandbox.filesystem.stat(settings.directory + "/", user=settings.user)
        image = (await client.api.get_template(name=settings.template)).template.config
        environments: dict[str, SandboxEnvironment] = {
            "default": cls(engagement, sandbox, settings.user or image.user, settings.directory or image.directory)
        }
        # A replica whose template has gone would be waited for to the end, so the templates are read before that.
        with contextlib.suppress(errors.DeadlineExceededError, errors.FailedPreconditionError):
            await engagement.replicas.wait(_FIRST_WAIT_SECONDS)
        for replica in terms.replicas:
            image = (await client.api.get_template(name=replica.template)).template.config
            environment = cls(engagement, replica.name, image.user, image.directory)
            for name in replica.name, *replica.aliases:
                if name == "default":
                    raise ValueError(
                        f"the replica {replica.name} is called default, as the agent's sandbox is; rename it"
                    )
                environments[name] = environment
        await engagement.replicas.wait()
        return environments

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        if sample := open_samples.get(environments["default"].as_type(cls).engagement.name):
            await sample.close()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        """Inspect calls it once every sample of the run has ended, or has been interrupted."""
        run.context = ""
        for sample in list(open_samples.values()):
            if cleanup:
                try:
                    await sample.close()
                    continue
                except errors.FirebreakError as error:
                    _log.warning("closing %s: %s", sample.name, error)
            await sample.forget()
            print(f"{sample.name} is still open; `inspect sandbox cleanup firebreak` closes it", file=sys.stderr)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        if id is not None and not id.startswith(PREFIX):
            raise ValueError(f"{id!r} is no sample's engagement; `firebreak engagement close` closes any")
        async with AsyncFirebreak() as client:
            if id is None:
                mine = [e async for e in client.engagements.list() if e.name.startswith(own_prefix())]
                left = [e for e in mine if e.info.state not in _ENDED]
            else:
                left = [await client.engagements.get(id)]
            for engagement in left:
                await engagement.close()
                print(f"closed {engagement.name}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """A timeout is the host's own verdict, and the command may have reached a target, so it is never run again."""
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        tails = {"stdout": bytearray(), "stderr": bytearray()}
        with _availability():
            try:
                command = await (await self.machine()).commands.start(
                    cmd,
                    env=env,
                    cwd=self._path(cwd) if cwd else self._directory,
                    user=user or self._user,
                    timeout_seconds=timeout or _LONGEST,
                    open_stdin=bool(input),
                )
            except errors.FirebreakError as error:
                if not _is_callers_doing(error):
                    raise
                # Such as an unknown user. A shell would say so in this way.
                return ExecResult(success=False, returncode=126, stdout="", stderr=f"{error}\n")
            except BaseException:
                if sample := open_samples.get(self.engagement.name):
                    await sample.settle()
                raise
            try:
                if input:
                    await command.feed(input)
                async with contextlib.aclosing(command.output()) as pieces:
                    async for piece in pieces:
                        tails[piece.stream] += piece.data
                        del tails[piece.stream][:-limit]
            except BaseException:
                with anyio.CancelScope(shield=True):
                    await command.abandon()
                raise
        result = firebreak.ExecResult(command.info, bytes(tails["stdout"]), bytes(tails["stderr"]))
        return _outcome(cmd, result, limit, timeout)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _file_errors(file):
            files = (await self.machine()).filesystem
            await files.write(self._path(file), contents, user=user or self._user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _file_errors(file):
            files = (await self.machine()).filesystem
            data = await files.read_bytes(self._path(file), user=user or self._user, max_bytes=limit)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        argv = ["firebreak", "sandbox", "shell", (await self.machine()).id]
        if who := user or self._user:
            argv += ["--user", who]
        if run.context:
            argv += ["--context", run.context]
        return SandboxConnection(type="firebreak", command=shlex.join(argv))

    def _path(self, path: str) -> str:
        return posixpath.join(self._directory, path)


def _outcome(cmd: list[str], result: firebreak.ExecResult, limit: int, timeout: int | None) -> ExecResult[str]:
    # The model reads standard error, and must not take a block for a finding.
    notices = "".join(f"firebreak: {line}\n" for line in result.notices)
    stderr = result.stderr + ("\n" if notices and result.stderr[-1:] not in ("", "\n") else "") + notices
    if result.timed_out:
        raise SandboxTimeoutError(f"the command timed out after {timeout} s", result.stdout + stderr, reason="command")
    if max(result.command.stdout_size, result.command.stderr_size) > limit:
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.stdout + stderr)
    if result.exit_code == 126 and result.stderr == f"{cmd[0]}: permission denied\n":
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), plain(cmd[0]))
    return ExecResult(success=result.exit_code == 0, returncode=result.exit_code, stdout=result.stdout, stderr=stderr)


def _is_callers_doing(error: errors.FirebreakError) -> bool:
    """Tells a bad request, or a living guest's refusal, from trouble with the sandbox itself."""
    return isinstance(error, errors.InvalidArgumentError) or error.message.startswith(GUEST)


@contextlib.contextmanager
def _availability() -> Iterator[None]:
    """Has a sandbox that is paused, dead or gone reported as such, and never as a command's output."""
    try:
        yield
    except (
        errors.FailedPreconditionError,
        errors.NotFoundError,
        errors.UnavailableError,
        errors.AbortedError,
    ) as error:
        raise SandboxUnavailableError(str(error)) from error


@contextlib.contextmanager
def _file_errors(file: str) -> Iterator[None]:
    """Raises the built-in errors, with the errno and the name that Inspect's tools tell the model."""
    numbers: dict[type[Exception], int] = {
        errors.GuestFileNotFoundError: errno.ENOENT,
        errors.GuestPermissionError: errno.EACCES,
        errors.GuestIsADirectoryError: errno.EISDIR,
        # Any other kind would end the sample, for a path that the model chose.
        errors.GuestNotADirectoryError: errno.ENOENT,
    }
    with _availability():
        try:
            yield
        except errors.TooLargeError:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        except errors.FirebreakError as error:
            if number := numbers.get(type(error)):
                raise OSError(number, os.strerror(number), file) from None
            if _is_callers_doing(error):
                raise GuestFileError(error.message) from None
            raise
