"""These archives stand in for a guest whose agent has been replaced. All of their paths are in the test's directory."""

import io
import os
import tarfile

import pytest

from firebreak import _archive, errors, v1
from firebreak.results import listed_entry


def entry(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for key, value in fields.items():
        setattr(info, key, value)
    return info


def archive(*entries):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as out:
        for info in entries:
            info.size = 5 if info.isreg() else 0
            out.addfile(info, io.BytesIO(b"guest"))
    return data


@pytest.fixture
def outside(tmp_path):
    directory = tmp_path / "outside"
    directory.mkdir()
    (directory / "file").write_text("ours")
    yield directory
    assert [(path.name, path.read_text()) for path in directory.iterdir()] == [("file", "ours")]


REFUSED = {
    "parent": lambda _: [entry("../outside/file")],
    "parent within": lambda _: [entry("a/../../outside/new")],
    "absolute": lambda outside: [entry(f"{outside}/new")],
    "through a link": lambda outside: [entry("a", tarfile.SYMTYPE, linkname=str(outside)), entry("a/file")],
    "directory through a link": lambda _: [
        entry("a", tarfile.SYMTYPE, linkname="../outside"),
        entry("a/new", tarfile.DIRTYPE),
    ],
    "the destination as a link": lambda outside: [entry(".", tarfile.SYMTYPE, linkname=str(outside))],
    "hard link": lambda outside: [entry("a", tarfile.LNKTYPE, linkname=f"{outside}/file")],
    "pipe": lambda _: [entry("a", tarfile.FIFOTYPE)],
    "sparse": lambda _: [entry("a", pax_headers={"GNU.sparse.map": "0,5", "GNU.sparse.size": "5"})],
    "long header": lambda _: [entry("a", pax_headers={"comment": "x" * 100_000})],
    "deep": lambda _: [entry("a/" * 300 + "b")],
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_unsafe_archive_is_refused_and_leaves_nothing(case, tmp_path, outside):
    with pytest.raises(errors.UnsafePathError):
        _archive.unpack(archive(entry("first"), *REFUSED[case](outside)), tmp_path / "to")
    assert not (tmp_path / "to").exists()


def test_a_file_replaces_a_link_and_does_not_follow_it(tmp_path, outside):
    _archive.unpack(archive(entry("a", tarfile.SYMTYPE, linkname=f"{outside}/file"), entry("a")), tmp_path / "to")
    assert (tmp_path / "to/a").read_text() == "guest"


def test_a_destination_that_an_earlier_copy_made_a_link_is_refused(tmp_path, outside):
    (tmp_path / "to").mkdir()
    (tmp_path / "to/loot").symlink_to(outside)
    with pytest.raises(errors.UnsafePathError, match="symbolic link"):
        _archive.destination("/loot", str(tmp_path / "to"))
    assert _archive.destination("/a/..", str(tmp_path / "to")) == tmp_path / "to"


def test_a_link_to_a_directory_is_followed_only_with_a_slash(tmp_path, outside):
    _archive.unpack(archive(entry("loot", tarfile.SYMTYPE, linkname=str(outside))), tmp_path)
    for source in "/file", "/a/.":
        with pytest.raises(errors.UnsafePathError, match="end it with a slash"):
            _archive.destination(source, f"{tmp_path}/loot")
    assert _archive.destination("/file", f"{tmp_path}/loot/").resolve() == outside / "file"
    assert _archive.destination("/a/.", f"{tmp_path}/loot/").resolve() == outside


def test_a_global_header_is_refused(tmp_path):
    header = tarfile.TarInfo.create_pax_global_header({"comment": "kept to the end"})
    with pytest.raises(errors.UnsafePathError, match="global"):
        _archive.unpack(io.BytesIO(header + archive(entry("a")).getvalue()), tmp_path / "to")


def test_nothing_is_set_id_or_writable_by_others(tmp_path):
    before = os.umask(0)
    try:
        _archive.unpack(archive(entry("d", tarfile.DIRTYPE, mode=0o7777), entry("d/f", mode=0o6777)), tmp_path)
        _archive.place(io.BytesIO(b"guest"), tmp_path / "g", 0o6777)
    finally:
        os.umask(before)
    assert {(tmp_path / name).stat().st_mode & 0o7777 for name in ("d", "d/f", "g")} == {0o755}


def test_entries_are_bounded_and_a_short_archive_is_an_error(tmp_path, monkeypatch):
    with pytest.raises(errors.UnsafePathError, match="middle"):
        _archive.unpack(io.BytesIO(archive(entry("a")).getvalue()[:514]), tmp_path / "to")
    monkeypatch.setattr(_archive, "MAX_ENTRIES", 2)
    _archive.unpack(archive(entry("a"), entry("b")), tmp_path / "to")
    with pytest.raises(errors.UnsafePathError, match="more than 2"):
        _archive.unpack(archive(entry("a"), entry("b"), entry("c")), tmp_path / "to")


@pytest.mark.parametrize("name", [b"", b"..", b"a/b", b"a\0"])
def test_a_listed_name_is_one_name(name):
    with pytest.raises(errors.UnsafePathError):
        listed_entry(v1.FileEntry(name=name))
