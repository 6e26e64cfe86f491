"""Files in a sandbox."""

from __future__ import annotations

import io
import os
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import IO

from firebreak import _archive, errors, v1
from firebreak._async import runtime
from firebreak._async.api import AsyncApi
from firebreak._config import StrPath
from firebreak._requests import CHUNK, build
from firebreak.results import FileEntry, file_entry, listed_entry

_MAX_READ = 256 << 20


class AsyncFilesystem:
    """The files of one sandbox. `user` is root by default, and a relative path starts at that user's home."""

    def __init__(self, api: AsyncApi, sandbox: str) -> None:
        self._api, self._sandbox = api, sandbox

    async def write(self, path: str, data: str | bytes, *, mode: int | None = None, user: str | None = None) -> None:
        """Makes missing parents. The file appears whole or not at all."""
        header = build(v1.WriteFileHeader, {"sandbox": self._sandbox, "path": path, "user": user, "mode": mode})
        content = data.encode() if isinstance(data, str) else data

        async def requests() -> AsyncGenerator[v1.WriteFileRequest]:
            yield v1.WriteFileRequest(header=header)
            for start in range(0, len(content), CHUNK):
                yield v1.WriteFileRequest(data=content[start : start + CHUNK])

        await self._send(requests, repeatable=True)

    async def read(self, path: str, *, user: str | None = None, max_bytes: int = _MAX_READ) -> str:
        """Returns a file that is UTF-8."""
        return (await self.read_bytes(path, user=user, max_bytes=max_bytes)).decode()

    async def read_bytes(self, path: str, *, user: str | None = None, max_bytes: int = _MAX_READ) -> bytes:
        """Raises TooLargeError past max_bytes. `download` takes a file of any size."""
        buffer = io.BytesIO()
        await self._fetch(path, user, buffer, allow_directory=False, max_bytes=max_bytes)
        return buffer.getvalue()

    async def upload(self, local: StrPath, path: str, *, user: str | None = None) -> None:
        """Copies a file or directory in, as `cp -r` does. A source that ends in "/." stands for its contents."""
        source = Path(local)
        header = build(v1.WriteFileHeader, {"sandbox": self._sandbox, "path": path, "user": user})
        header.name, header.directory = _archive.base_name(os.fspath(local)), source.is_dir()
        header.mode = source.stat().st_mode & 0o777

        async def requests() -> AsyncGenerator[v1.WriteFileRequest]:
            with await runtime.offload(_archive.contents, source) as file:
                yield v1.WriteFileRequest(header=header)
                while data := await runtime.offload(file.read, CHUNK):
                    yield v1.WriteFileRequest(data=data)

        # Once a directory has been made, a second copy would go inside it. A pipe can be read only once.
        await self._send(requests, repeatable=source.is_file())

    async def _send(self, requests: Callable[[], AsyncGenerator[v1.WriteFileRequest]], *, repeatable: bool) -> None:
        patience = self._api.caller.patience()
        while True:
            try:
                await self._api.write_file(requests())
                return
            except errors.FirebreakError as error:
                await patience.bear(error, repeatable=repeatable)

    async def download(self, path: str, local: StrPath, *, user: str | None = None) -> Path:
        """Copies a file or directory out, as `cp -r` does, and returns where it is.

        Whatever the guest sends, nothing is written outside that, or is a device, set-id or writable by others.
        """
        to = _archive.destination(path, os.fspath(local))
        with _archive.spool_beside(to) as spool:
            info = await self._fetch(path, user, spool, allow_directory=True, max_bytes=None)
            if info.directory:
                await runtime.offload(_archive.unpack, spool, to)
            else:
                await runtime.offload(_archive.place, spool, to, info.mode)
        return to

    async def _fetch(
        self, path: str, user: str | None, to: IO[bytes], *, allow_directory: bool, max_bytes: int | None
    ) -> v1.FileInfo:
        patience, info = self._api.caller.patience(), v1.FileInfo()
        while True:
            to.seek(0)
            to.truncate()
            stream = self._api.read_file(sandbox=self._sandbox, path=path, user=user, allow_directory=allow_directory)
            try:
                async with stream:
                    async for reply in stream:
                        if reply.HasField("info"):
                            info = reply.info
                        to.write(reply.data)
                        if max_bytes is not None and to.tell() > max_bytes:
                            raise errors.TooLargeError(f"{path} is larger than max_bytes, {max_bytes}", "ReadFile")
                return info
            except errors.FirebreakError as error:
                await patience.bear(error)

    async def list(self, path: str, *, user: str | None = None) -> AsyncGenerator[FileEntry]:
        """Yields a directory's entries, by name. No name has a slash, or is "." or ".."."""
        async for entry in self._api.list_files_all(sandbox=self._sandbox, path=path, user=user, page_size=1000):
            yield listed_entry(entry)

    async def stat(self, path: str, *, follow_links: bool = False, user: str | None = None) -> FileEntry:
        reply = await self._api.stat_file(sandbox=self._sandbox, path=path, user=user, follow_links=follow_links)
        return file_entry(reply.entry)

    async def exists(self, path: str, *, user: str | None = None) -> bool:
        try:
            await self.stat(path, follow_links=True, user=user)
        except (errors.GuestFileNotFoundError, errors.GuestNotADirectoryError):
            return False
        return True

    async def move(self, path: str, destination: str, *, user: str | None = None) -> None:
        """Renames it within one filesystem. `destination` is its whole new path."""
        await self._api.move_file(sandbox=self._sandbox, path=path, destination=destination, user=user)

    async def remove(
        self, path: str, *, recursive: bool = False, missing_ok: bool = False, user: str | None = None
    ) -> None:
        await self._api.remove_file(
            sandbox=self._sandbox, path=path, recursive=recursive, allow_missing=missing_ok, user=user
        )
