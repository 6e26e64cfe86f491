"""Exceptions, by cause. Each is a FirebreakError."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from firebreak._text import plain

if TYPE_CHECKING:
    from firebreak.results import ExecResult


class FirebreakError(Exception):
    """Anything that Firebreak refused or could not do. `method` names the call, if one failed."""

    def __init__(self, message: str, method: str = "") -> None:
        # A guest may have written part of it, and a traceback goes to a terminal.
        self.message = "\n".join(map(plain, message.split("\n")))
        self.method = method
        super().__init__(self.message)


class ConfigurationError(FirebreakError):
    """No Firebreak was found, or its address, token or CA cannot be used."""


class InvalidArgumentError(FirebreakError):
    """The request is wrong, whatever state things are in."""


class AuthenticationError(FirebreakError):
    """The token is unknown, expired or revoked."""


class PermissionDeniedError(FirebreakError):
    """The token's role may not do this."""


class NotFoundError(FirebreakError):
    """It does not exist, or belongs to somebody else."""


class AlreadyExistsError(FirebreakError):
    """The name is taken."""


class FailedPreconditionError(FirebreakError):
    """It is in the wrong state for this, such as paused or closed."""


class PausedError(FailedPreconditionError):
    """A pause refused it. The same call may work after the resume."""


class ResourceExhaustedError(FirebreakError):
    """A quota or a limit has been reached, or there is no room."""


class RateLimitedError(ResourceExhaustedError):
    """The tenant has made too many calls this second. The call had no effect."""


class TooLargeError(ResourceExhaustedError):
    """A file is larger than the caller's limit."""


class UnavailableError(FirebreakError):
    """A service is away. The call may or may not have had its effect."""


class UnreachableError(UnavailableError):
    """No scheduler answered."""


class DeadlineExceededError(FirebreakError):
    """The time for a call or a wait has passed."""


class CallCancelledError(FirebreakError):
    """The stream or the client was closed during the call."""


class AbortedError(FirebreakError):
    """Something else overtook it."""


class CommandLostError(AbortedError):
    """A command's sandbox ended, or stopped answering, while it ran."""


class UnimplementedError(FirebreakError):
    """The server is of a release that lacks this call."""


class GuestFileNotFoundError(NotFoundError, FileNotFoundError):
    """The sandbox has no such file."""


class GuestPermissionError(PermissionDeniedError, PermissionError):
    """That user of the sandbox may not do this to the file."""


class GuestIsADirectoryError(FailedPreconditionError, IsADirectoryError):
    """The path in the sandbox is a directory."""


class GuestNotADirectoryError(FailedPreconditionError, NotADirectoryError):
    """Part of the path in the sandbox is no directory."""


class UnsafePathError(FirebreakError):
    """What a guest sent could have been written outside its destination, or is malformed."""


class CommandFailedError(FirebreakError):
    """From ExecResult.check: the command did not exit with 0."""

    def __init__(self, message: str, result: ExecResult) -> None:
        super().__init__(message)
        self.result = result


class ForkError(FirebreakError):
    """A fork did not make every child. `children` are running, and `failures` has the others' errors by index."""

    def __init__(self, children: Sequence[Any], failures: Mapping[int, FirebreakError]) -> None:
        total = len(children) + len(failures)
        super().__init__(f"{len(failures)} of {total} children were not made: {failures[min(failures)]}", "ForkSandbox")
        self.children = list(children)
        self.failures = dict(failures)
