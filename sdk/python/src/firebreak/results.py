"""What commands and files are described by."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, Self

from firebreak import v1
from firebreak._text import plain
from firebreak.errors import CommandFailedError, UnsafePathError

_HELD = "held as "
_MAX_NOTICES = 16


@dataclass(frozen=True)
class Denial:
    """Attempts on one address or name that the proxy stopped for one reason."""

    destination: str
    reason: str
    count: int

    @property
    def hold(self) -> str | None:
        """The id of the hold, if the request waited for a person and was not released in time."""
        return self.reason.removeprefix(_HELD).partition(":")[0] if self.reason.startswith(_HELD) else None


@dataclass(frozen=True)
class Output:
    """A piece of a command's output. `offset` is where it begins in its stream."""

    stream: Literal["stdout", "stderr"]
    offset: int
    data: bytes


@dataclass(frozen=True, repr=False)
class ExecResult:
    """A command that has ended, and its output."""

    command: v1.Command
    stdout_bytes: bytes
    stderr_bytes: bytes

    @cached_property
    def stdout(self) -> str:
        """With U+FFFD for whatever is not UTF-8."""
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def state(self) -> str:
        """One of "exited", "signaled", "timed_out", "cancelled" and "output_limit"."""
        return v1.CommandState.Name(self.command.state).removeprefix("COMMAND_STATE_").lower()

    @property
    def exit_code(self) -> int:
        """As the CLI exits: 128 more than a signal's number, 124 after a timeout, and 125 if it was stopped."""
        if self.command.state == v1.CommandState.COMMAND_STATE_EXITED:
            return self.command.exit_code
        if self.command.state == v1.CommandState.COMMAND_STATE_SIGNALED:
            return 128 + self.command.signal
        return 124 if self.timed_out else 125

    @property
    def timed_out(self) -> bool:
        return self.command.state == v1.CommandState.COMMAND_STATE_TIMED_OUT

    @property
    def denials(self) -> list[Denial]:
        """What the proxy denied or held in the sandbox while the command ran: at most 1,024 entries."""
        return [Denial(d.destination, d.reason, d.count) for d in self.command.denials]

    @property
    def holds(self) -> list[str]:
        """The ids of the holds among the denials."""
        return list(dict.fromkeys(d.hold for d in self.denials if d.hold))

    @property
    def denied_count(self) -> int:
        return self.command.denied_count

    @property
    def shed_count(self) -> int:
        """In-scope probes that a limit or a stall kept from being sent. Above 0, a scan is incomplete."""
        return self.command.shed_count

    @property
    def notices(self) -> list[str]:
        """All that the output should be read in the light of, a line each, for a person or a model."""
        shown = self.denials[:_MAX_NOTICES]
        lines = [plain(f"denied {_counted(d.count, 'attempt')} on {d.destination}: {d.reason}") for d in shown]
        if rest := self.denied_count - sum(d.count for d in shown):
            lines.append(f"denied {_counted(rest, 'more attempt')}")
        if self.shed_count:
            probes = _counted(self.shed_count, "probe")
            lines.append(f"incomplete scan: a limit or a stall kept {probes} from being sent; slow down")
        if self.command.missing_output_size:
            lines.append(f"{_counted(self.command.missing_output_size, 'byte')} of its output went missing")
        if self.command.denials_unknown:
            lines.append("the proxy was down for part of this command, so its network results may be incomplete")
        return lines

    def check(self) -> Self:
        """Raises CommandFailedError unless the command exited with 0."""
        if self.exit_code == 0:
            return self
        program = "".join(self.command.argv[:1])
        lines = [f"{program} ended with {self.exit_code} ({self.state})", self.stderr[-2000:].strip(), *self.notices]
        raise CommandFailedError("\n".join(filter(None, lines)), self)

    def __repr__(self) -> str:
        return (
            f"ExecResult(exit_code={self.exit_code}, stdout={self.stdout_bytes[:200]!r}, "
            f"stderr={self.stderr_bytes[:200]!r}, notices={self.notices!r})"
        )


def _counted(n: int, noun: str) -> str:
    return f"{n} {noun}" if n == 1 else f"{n} {noun}s"


@dataclass(frozen=True)
class FileEntry:
    """A file, as its guest describes it. Bytes of a name that are not UTF-8 are escaped as os.fsdecode does."""

    name: str
    type: str
    """One of "file", "directory", "symlink" and "other"."""
    size: int
    mode: int
    uid: int
    gid: int
    modify_time: datetime = field(compare=False)
    target: str
    """Where a symbolic link leads."""


def file_entry(entry: v1.FileEntry) -> FileEntry:
    last = int(datetime(9999, 12, 31, tzinfo=UTC).timestamp())
    return FileEntry(
        name=entry.name.decode(errors="surrogateescape"),
        type=v1.FileType.Name(entry.type).removeprefix("FILE_TYPE_").lower(),
        size=entry.size,
        mode=entry.mode,
        uid=entry.uid,
        gid=entry.gid,
        modify_time=datetime.fromtimestamp(min(max(entry.modify_time.seconds, 0), last), UTC),
        target=entry.target.decode(errors="surrogateescape"),
    )


def listed_entry(entry: v1.FileEntry) -> FileEntry:
    """Is file_entry for a name that the caller may join to a local directory."""
    if entry.name in (b"", b".", b"..") or b"/" in entry.name or b"\0" in entry.name:
        raise UnsafePathError(f"the sandbox listed {entry.name[:200]!r}, which is no file's name")
    return file_entry(entry)
