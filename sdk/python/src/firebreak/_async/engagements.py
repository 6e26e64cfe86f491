"""Engagements, and what belongs to one."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Self

from firebreak import _archive, _engagement_file, _status, errors, v1
from firebreak._async import runtime
from firebreak._async.api import AsyncApi
from firebreak._async.holds import AsyncHolds
from firebreak._async.listener import AsyncBoard, AsyncCallbacks
from firebreak._async.replicas import AsyncReplicas
from firebreak._config import StrPath


class AsyncEngagement:
    """One authorised test. As a context manager it is closed at the end, for good."""

    def __init__(self, api: AsyncApi, info: v1.Engagement) -> None:
        self._api = api
        self.name = info.name
        self.info = info
        """As it was last seen."""
        self.replicas = AsyncReplicas(api, info.name)
        self.holds = AsyncHolds(api, info.name)
        self.board = AsyncBoard(api, info.name)
        self.callbacks = AsyncCallbacks(api, info.name)

    def __repr__(self) -> str:
        return f"AsyncEngagement({self.name!r})"

    async def refresh(self) -> v1.Engagement:
        self.info = (await self._api.get_engagement(name=self.name)).engagement
        return self.info

    async def agent_token(self, *, ttl_seconds: float | None = None, description: str = "") -> str:
        """Returns a token that drives this engagement's sandboxes, and can never approve, change scope or resume."""
        reply = await self._api.create_token(
            role=v1.Role.ROLE_AGENT, engagement=self.name, ttl_seconds=ttl_seconds, description=description
        )
        return reply.secret

    async def events(
        self, *, kinds: Sequence[str] = (), sandbox: str = "", after_id: int = 0, follow: bool = False
    ) -> AsyncGenerator[v1.Event]:
        """Yields its evidence in order. Across a cut it misses none and repeats none."""
        replies = self._api.caller.resumed(
            lambda: self._api.stream_events(
                engagement=self.name, kinds=kinds, sandbox=sandbox, after_id=after_id, follow=follow
            )
        )
        async with contextlib.aclosing(replies):
            async for reply in replies:
                for event in reply.events:
                    after_id = event.id
                    yield event

    async def export_evidence(self, path: StrPath) -> None:
        """Writes a bundle for `firebreak evidence verify`, whole or not at all."""
        with _archive.spool_beside(Path(path)) as spool:
            async with self._api.export_evidence(engagement=self.name) as pieces:
                async for piece in pieces:
                    spool.write(piece.data)
            await runtime.offload(_archive.place, spool, Path(path), 0o600)

    async def pause(self, reason: str = "", *, snapshot: bool = False) -> v1.HaltOutcome:
        """Cuts its traffic and freezes its VMs. The outcome names any host that has not acknowledged that."""
        target = v1.HaltTarget(engagement=self.name)
        return (await self._api.pause(target=target, reason=reason, snapshot=snapshot)).outcome

    async def resume(self, reason: str) -> v1.HaltOutcome:
        return (await self._api.resume(target=v1.HaltTarget(engagement=self.name), reason=reason)).outcome

    async def kill(self, reason: str = "", *, snapshot: bool = False) -> v1.HaltOutcome:
        """Cuts its traffic and ends its VMs, for good."""
        target = v1.HaltTarget(engagement=self.name)
        return (await self._api.kill(target=target, reason=reason, snapshot=snapshot)).outcome

    async def close(self) -> None:
        """Destroys its VMs and snapshots, revokes its agent tokens and seals its log."""
        self.info = (await self._api.close_engagement(name=self.name)).engagement

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._api.caller.link.clean_ups.finish(self.close)


class AsyncEngagements:
    """Opens and finds engagements."""

    def __init__(self, api: AsyncApi) -> None:
        self._api = api

    async def create(self, file: _engagement_file.Source, *, name: str | None = None) -> AsyncEngagement:
        """Opens one from the path of its file, a mapping with the same keys, or a v1.EngagementFile.

        `name` replaces the file's. It does not wait for replicas. Only with a path are the local files that it
        names read, so that file must come from somebody who may read them.
        """
        return await self._send("create", file, name)

    async def update(self, file: _engagement_file.Source, *, name: str | None = None) -> AsyncEngagement:
        """Replaces the engagement that the file names. Open flows are judged again."""
        return await self._send("update", file, name)

    async def get(self, name: str) -> AsyncEngagement:
        return AsyncEngagement(self._api, (await self._api.get_engagement(name=name)).engagement)

    async def list(self) -> AsyncGenerator[AsyncEngagement]:
        async for info in self._api.list_engagements_all():
            yield AsyncEngagement(self._api, info)

    async def _send(self, verb: str, source: _engagement_file.Source, name: str | None) -> AsyncEngagement:
        prepared = await runtime.offload(_engagement_file.prepare, source, name)
        if prepared.cli_directory:
            return await self.get(await self._send_by_cli(verb, prepared.file, prepared.cli_directory))
        if verb == "create":
            return AsyncEngagement(self._api, (await self._api.create_engagement(file=prepared.file)).engagement)
        return AsyncEngagement(self._api, (await self._api.update_engagement(file=prepared.file)).engagement)

    async def _send_by_cli(self, verb: str, file: v1.EngagementFile, directory: Path) -> str:
        program = shutil.which(os.environ.get("FIREBREAK_CLI") or "firebreak")
        if not program:
            raise errors.ConfigurationError(
                f"{file.filename} has a Compose file or a template to build, which needs Firebreak's CLI; "
                "put it on the PATH, or set FIREBREAK_CLI"
            )
        argv = [os.path.abspath(program), "engagement", verb, "--json", "-f", "-"]
        env = {**os.environ, **self._api.caller.link.config.environment()}
        status, stdout, stderr = await runtime.run(argv, file.text.encode(), directory, env)
        try:
            last = json.loads((stderr if status else stdout).splitlines()[-1])
            if status == 0:
                return str(last["name"])
            message, code = f"{file.filename}: {last['error']}", str(last.get("code"))
        except (IndexError, KeyError, TypeError, ValueError):
            message, code = f"{program} exited with {status}: {stderr[-2000:].decode(errors='replace')}", ""
        raise _status.from_name(code, message, f"{verb.title()}Engagement")
