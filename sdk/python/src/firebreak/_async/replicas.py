"""The copies of an engagement's target."""

from __future__ import annotations

import time
from collections.abc import Sequence

from firebreak import errors, v1
from firebreak._async import runtime
from firebreak._async.api import AsyncApi
from firebreak._async.sandboxes import AsyncMachine

_SETTLED = (v1.ReplicaState.REPLICA_STATE_READY, v1.ReplicaState.REPLICA_STATE_DONE)
_ON_THE_WAY = (v1.ReplicaState.REPLICA_STATE_PENDING, v1.ReplicaState.REPLICA_STATE_STARTING)


class AsyncReplicas:
    """The replicas of one branch."""

    def __init__(self, api: AsyncApi, engagement: str, branch: str = "main") -> None:
        self._api, self._engagement, self._branch = api, engagement, branch

    def of_branch(self, branch: str) -> AsyncReplicas:
        return AsyncReplicas(self._api, self._engagement, branch)

    async def list(self) -> Sequence[v1.Replica]:
        return [*(await self._api.list_replicas(engagement=self._engagement, branch=self._branch)).replicas]

    async def get(self, name: str) -> v1.Replica:
        """Finds one by its name or an alias."""
        for replica in await self.list():
            if name == replica.name or name in replica.aliases:
                return replica
        raise errors.NotFoundError(f"{self._engagement} has no replica {name!r}")

    async def machine(self, name: str) -> AsyncMachine:
        """Returns the VM that it has now, for an admin to work in. A reset gives it another."""
        replica = await self.get(name)
        if not replica.sandbox:
            raise errors.FailedPreconditionError(f"the replica {name} has no VM: {replica.state_reason}")
        return AsyncMachine(self._api, replica.sandbox)

    async def wait(self, timeout_seconds: float = 900) -> Sequence[v1.Replica]:
        """Returns them once all are ready. It gives up on one that has failed, is lost or is frozen."""
        deadline, pause = time.monotonic() + timeout_seconds, 0.02
        while True:
            reply = await self._api.list_replicas(engagement=self._engagement, branch=self._branch)
            waiting = [replica for replica in reply.replicas if replica.state not in _SETTLED]
            for r in waiting:
                if r.state not in _ON_THE_WAY:
                    why = f"the replica {r.name} will not be ready: {r.state_reason}\n{r.log_tail[-2000:]}"
                    raise errors.FailedPreconditionError(why.strip())
            if not waiting:
                if reply.initial_failure:
                    why = f"the replicas are ready, but have no initial snapshot: {reply.initial_failure}"
                    raise errors.FailedPreconditionError(why)
                return [*reply.replicas]
            if time.monotonic() >= deadline:
                late = waiting[0]
                why = f"the replica {late.name} is not ready after {timeout_seconds} s: {late.state_reason}"
                raise errors.DeadlineExceededError(why)
            await runtime.sleep(pause)
            pause = min(1.25 * pause, 0.25)

    async def log(self, name: str) -> bytes:
        """Returns the newest 4 MiB of what its command and seeds have written."""
        async with self._api.stream_replica_log(engagement=self._engagement, branch=self._branch, replica=name) as log:
            return b"".join([piece.data async for piece in log])

    async def snapshot(self, name: str = "", *, request_id: str | None = None) -> v1.ReplicaSnapshot:
        """Saves them all at one moment."""
        reply = await self._api.snapshot_replicas(
            engagement=self._engagement, branch=self._branch, name=name, request_id=request_id
        )
        return reply.snapshot

    async def reset(
        self, snapshot: str = "", *, cold: bool = False, fresh: bool = False, request_id: str | None = None
    ) -> Sequence[v1.Replica]:
        """Puts them back as they were in a snapshot, or with none when they were first ready."""
        reply = await self._api.reset_replicas(
            engagement=self._engagement,
            branch=self._branch,
            snapshot=snapshot,
            cold=cold,
            fresh=fresh,
            request_id=request_id,
        )
        return [*reply.replicas]
