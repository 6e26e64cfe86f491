import json

import pytest

from firebreak import errors, v1
from firebreak._engagement_file import prepare

NAMES_FILES = "name: a\nscope: {file: scope.txt}\nservices: {host: pay.test, virtual: pay.har}\n"


def test_only_a_path_has_the_files_that_it_names_read(tmp_path, monkeypatch):
    (tmp_path / "e.yaml").write_text(NAMES_FILES, encoding="utf-16")
    (tmp_path / "scope.txt").write_text("rules")
    with pytest.raises(errors.InvalidArgumentError, match=r"e\.yaml:3: services\.virtual: .*pay\.har"):
        prepare(tmp_path / "e.yaml", None)
    (tmp_path / "pay.har").write_text("routes")
    file = prepare(tmp_path / "e.yaml", None).file
    assert (file.text, file.scope_file, dict(file.files)) == (NAMES_FILES, b"rules", {"pay.har": b"routes"})

    monkeypatch.chdir(tmp_path)
    for source in v1.EngagementFile(text=NAMES_FILES), {"scope": {"file": "scope.txt"}, "compose": "c.yaml"}:
        prepared = prepare(source, None)
        assert not (prepared.file.scope_file or prepared.file.files or prepared.cli_directory)


def test_a_named_file_is_bounded(tmp_path):
    (tmp_path / "e.yaml").write_text(NAMES_FILES)
    (tmp_path / "scope.txt").write_bytes(bytes((8 << 20) + 1))
    with pytest.raises(errors.InvalidArgumentError, match="limit of 8 MiB"):
        prepare(tmp_path / "e.yaml", None)


@pytest.mark.parametrize(
    ("text", "by_cli"),
    [("compose: c.yaml", True), ("replicas: [{image: x}]", True), ("replicas: [{template: x}]", False), ("{[", False)],
)
def test_what_must_be_built_is_left_to_the_cli(text, by_cli, tmp_path):
    (tmp_path / "e.yaml").write_text(text)
    assert prepare(tmp_path / "e.yaml", None).cli_directory == (tmp_path if by_cli else None)


def test_a_new_name_changes_nothing_else():
    def renamed(text):
        return prepare(v1.EngagementFile(text=text), "new").file.text

    around = "# é name: x\nreplicas: [{name: r}]\nname: %s # y\nwindows: [{from: 20:00}]\n"
    assert renamed(around % "'old'") == around % '"new"'
    assert renamed(json.dumps({"name": "old"}, indent="\t")) == '{\n\t"name": "new"\n}'
    with pytest.raises(errors.InvalidArgumentError, match="no `name`"):
        renamed("expires: 1h")
