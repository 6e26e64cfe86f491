"""The Python client for Firebreak: Firebreak blocks, and AsyncFirebreak is for asyncio.

firebreak.errors has the exceptions, and firebreak.v1 the API's messages.
"""

from firebreak import errors, v1
from firebreak._async.api import AsyncApi
from firebreak._async.client import AsyncFirebreak
from firebreak._async.commands import AsyncCommand, AsyncCommands
from firebreak._async.engagements import AsyncEngagement, AsyncEngagements
from firebreak._async.files import AsyncFilesystem
from firebreak._async.holds import AsyncHolds
from firebreak._async.listener import AsyncBoard, AsyncCallbacks
from firebreak._async.ports import AsyncForward
from firebreak._async.replicas import AsyncReplicas
from firebreak._async.sandboxes import AsyncMachine, AsyncSandbox, AsyncSandboxes
from firebreak._async.wire import AsyncStream
from firebreak._sync.api import Api
from firebreak._sync.client import Firebreak
from firebreak._sync.commands import Command, Commands
from firebreak._sync.engagements import Engagement, Engagements
from firebreak._sync.files import Filesystem
from firebreak._sync.holds import Holds
from firebreak._sync.listener import Board, Callbacks
from firebreak._sync.ports import Forward
from firebreak._sync.replicas import Replicas
from firebreak._sync.sandboxes import Machine, Sandbox, Sandboxes
from firebreak._sync.wire import Stream
from firebreak.errors import FirebreakError
from firebreak.results import Denial, ExecResult, FileEntry, Output

__all__ = [
    "Api",
    "AsyncApi",
    "AsyncBoard",
    "AsyncCallbacks",
    "AsyncCommand",
    "AsyncCommands",
    "AsyncEngagement",
    "AsyncEngagements",
    "AsyncFilesystem",
    "AsyncFirebreak",
    "AsyncForward",
    "AsyncHolds",
    "AsyncMachine",
    "AsyncReplicas",
    "AsyncSandbox",
    "AsyncSandboxes",
    "AsyncStream",
    "Board",
    "Callbacks",
    "Command",
    "Commands",
    "Denial",
    "Engagement",
    "Engagements",
    "ExecResult",
    "FileEntry",
    "Filesystem",
    "Firebreak",
    "FirebreakError",
    "Forward",
    "Holds",
    "Machine",
    "Output",
    "Replicas",
    "Sandbox",
    "Sandboxes",
    "Stream",
    "errors",
    "v1",
]
