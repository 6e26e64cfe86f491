"""Carries files and directories between the local disk and a guest.

The guest is hostile. Nothing is written outside the destination or through a link, and nothing is a device,
set-id or writable by others.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import stat
import tarfile
import tempfile
from pathlib import Path, PurePath
from typing import IO

from firebreak.errors import UnsafePathError

MAX_ENTRIES = 1_000_000
MAX_DEPTH = 256
_MAX_HEADER = 64 << 10
_GUEST_MODES = 0o755


def contents(source: Path) -> IO[bytes]:
    """Opens a file, or an archive of a directory."""
    if not source.is_dir():
        return source.open("rb")
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        _pack(source, file)
        file.seek(0)
        on_failure.pop_all()
        return file


def _pack(directory: Path, to: IO[bytes]) -> None:
    """Writes a directory's contents as a tar archive. Links stay links; sockets, pipes and devices are left out."""
    with tarfile.open(fileobj=to, mode="w") as archive:
        pending = [directory]
        while pending:
            for path in sorted(pending.pop().iterdir()):
                info = path.lstat()
                entry = tarfile.TarInfo(path.relative_to(directory).as_posix())
                entry.mode, entry.mtime = info.st_mode & 0o777, int(info.st_mtime)
                if stat.S_ISDIR(info.st_mode):
                    entry.type = tarfile.DIRTYPE
                    archive.addfile(entry)
                    pending.append(path)
                elif stat.S_ISLNK(info.st_mode):
                    entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
                    archive.addfile(entry)
                elif stat.S_ISREG(info.st_mode):
                    entry.size = info.st_size
                    with path.open("rb") as file:
                        archive.addfile(entry, file)


def base_name(source: str) -> str:
    """The name that a source gets inside a directory, or "" for its contents alone."""
    name = source.rstrip("/").rpartition("/")[2]
    return "" if name in (".", "..") else name


def destination(source: str, local: str) -> Path:
    """Where `cp -r` would put a guest's path. An earlier copy may have left a guest's link there."""
    if os.path.islink(local):  # With a slash at its end, which Path would drop, it is what the link leads to.
        raise UnsafePathError(f"{local} is a symbolic link; name the place that it leads to, or end it with a slash")
    path, name = Path(local), base_name(source)
    if name and (path.is_dir() or local.endswith("/")):
        path /= _one_name(name)
        if path.is_symlink():
            raise UnsafePathError(f"{path} is a symbolic link; name the place that it leads to")
    return path


def spool_beside(path: Path) -> IO[bytes]:
    """A nameless file on the disk that path will be on, since the temporary directory may be memory."""
    absolute = path.absolute()
    return tempfile.TemporaryFile(dir=next(p for p in (absolute, *absolute.parents) if p.is_dir()))


def place(data: IO[bytes], path: Path, mode: int) -> None:
    """Puts all of data at path, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _replace(path, mode & _GUEST_MODES | 0o600, data, 0, data.seek(0, os.SEEK_END))


def unpack(data: IO[bytes], directory: Path) -> None:
    """Merges a tar archive into a directory. If it has to make that and then fails, it removes it again."""
    made = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        _unpack(data, directory)
    except BaseException:
        if made:
            shutil.rmtree(directory, ignore_errors=True)
        raise


class _Headers(io.RawIOBase):
    """What tarfile reads through, since it would take a header of any size into memory."""

    def __init__(self, data: IO[bytes]) -> None:
        self._data = data

    def read(self, size: int = -1, /) -> bytes:
        if not 0 <= size <= _MAX_HEADER:
            raise UnsafePathError(f"the sandbox sent a tar header of more than {_MAX_HEADER} bytes")
        return self._data.read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self._data.seek(offset, whence)

    def tell(self) -> int:
        return self._data.tell()


def _unpack(data: IO[bytes], directory: Path) -> None:
    data.seek(0)
    try:
        with tarfile.open(fileobj=_Headers(data), mode="r:") as archive:
            for _ in range(MAX_ENTRIES + 1):
                entry = archive.next()
                if archive.pax_headers:  # It would keep them all, and no honest guest sends one.
                    raise UnsafePathError("the sandbox sent a global tar header")
                if entry is None:
                    return
                vars(archive)["members"].clear()  # It would keep them all.
                _unpack_entry(entry, data, directory)
    except (tarfile.TarError, RecursionError, ValueError) as error:
        raise UnsafePathError(f"the sandbox sent a malformed archive: {error}") from None
    raise UnsafePathError(f"the directory has more than {MAX_ENTRIES} entries")


def _unpack_entry(entry: tarfile.TarInfo, data: IO[bytes], directory: Path) -> None:
    def refusal(why: str) -> UnsafePathError:
        return UnsafePathError(f"the sandbox sent {entry.name[:200]!r}, which {why}")

    names = [_one_name(name) for name in entry.name.split("/") if name not in ("", ".")]
    if entry.name.startswith("/") or not (names or entry.isdir()):
        raise refusal("is outside the destination")
    if len(names) > MAX_DEPTH:
        raise refusal(f"is more than {MAX_DEPTH} directories deep")
    if entry.issparse() or entry.size < 0 or not (entry.isreg() or entry.isdir() or entry.issym()):
        raise refusal("is not a plain file, a directory or a symbolic link")

    mode, path = entry.mode & _GUEST_MODES, directory
    for depth, name in enumerate(names if entry.isdir() else names[:-1], 1):
        path /= name
        if path.is_symlink():
            raise refusal("is behind a symbolic link")
        path.mkdir(mode | 0o700 if depth == len(names) else 0o755, exist_ok=True)
    if entry.issym():
        (path / names[-1]).unlink(missing_ok=True)
        (path / names[-1]).symlink_to(entry.linkname)
    elif entry.isreg():
        _replace(path / names[-1], mode, data, entry.offset_data, entry.size)
        with contextlib.suppress(OverflowError, ValueError):
            os.utime(path / names[-1], (entry.mtime, entry.mtime))


def _one_name(name: str) -> str:
    # On Windows, a backslash or a drive would make it more than one.
    if name == ".." or PurePath(name).name != name:
        raise UnsafePathError(f"the sandbox sent the name {name[:200]!r}, which leads outside the destination")
    return name


def _replace(path: Path, mode: int, data: IO[bytes], offset: int, size: int) -> None:
    """Renames a new file into place, which follows no link that is there."""
    descriptor, temporary = tempfile.mkstemp(prefix=".firebreak-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            data.seek(offset)
            while size > 0:
                piece = data.read(min(size, 1 << 20))
                if not piece:
                    raise UnsafePathError(f"the sandbox's archive ends in the middle of {path.name[:200]!r}")
                size -= file.write(piece)
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
