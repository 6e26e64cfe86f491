"""Names and opens each sample's engagement, and sees that it is closed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
import socket

import anyio

from firebreak import AsyncEngagement, AsyncFirebreak, errors

PREFIX = "inspect-"

_NO_SCOPE = {"name": "inspect", "expires": "24h"}


class Run:
    """What the samples of one run share. Inspect has one run at a time in a process."""

    def __init__(self) -> None:
        self.context = ""
        """Where it began, so that a `firebreak context use` meanwhile moves no sample to another cluster."""
        self.opening = anyio.Lock()

    def connect(self) -> AsyncFirebreak:
        return AsyncFirebreak(context=self.context)


def own_prefix() -> str:
    """Marks this user's on this machine, so that a clean-up spares the runs of others in the tenant."""
    owner = f"{socket.gethostname()} {os.path.expanduser('~')}"
    return f"{PREFIX}{hashlib.sha256(os.fsencode(owner)).hexdigest()[:8]}-"


def engagement_name(task: str, sample: object) -> str:
    """A closed engagement keeps its name, so each is new."""
    words = [
        re.sub("[^a-z0-9]+", "-", str(word).lower())[:most].strip("-") for word, most in ((task, 20), (sample, 14))
    ]
    return own_prefix() + "-".join([*filter(None, words), secrets.token_hex(5)])


class Sample:
    """One sample's engagement, from before it is asked for until it is known to be closed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.client = run.connect()
        open_samples[name] = self

    async def open(self, file: str | None) -> AsyncEngagement:
        """Samples take turns, so that the first builds the replicas' templates and the rest find them."""
        async with run.opening:
            with anyio.CancelScope(shield=True):  # Otherwise it might be opened just after the clean-up.
                engagement = await self.client.engagements.create(file or _NO_SCOPE, name=self.name)
        return engagement

    async def settle(self) -> None:
        """Waits for interrupted commands to be cancelled, so that none runs on under a scorer."""
        with anyio.CancelScope(shield=True):
            await self.client.api.caller.link.clean_ups.wait()

    async def close(self) -> None:
        """Goes on though the run is being cancelled. If it fails, the end of the run tries again."""
        with anyio.CancelScope(shield=True):
            with contextlib.suppress(errors.NotFoundError):
                await self.client.api.close_engagement(name=self.name)
            await self.forget()

    async def forget(self) -> None:
        open_samples.pop(self.name, None)
        await self.client.close()


run = Run()
open_samples: dict[str, Sample] = {}
