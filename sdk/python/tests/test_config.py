import json
import os
import socket

import pytest

from firebreak import Firebreak, _config, errors

PEM = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [*os.environ]:
        if name.startswith(("FIREBREAK_", "XDG_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def dev(directory, token):
    directory.mkdir(parents=True)
    (directory / "client.json").write_text(json.dumps({"address": "127.0.0.1:1", "token": token, "ca": PEM}))


def find(address="", token="", ca="", tenant="", data_dir=""):
    return _config.find(address, token, ca, tenant, data_dir)


def test_dev_is_found_by_the_nearest_setting(home, monkeypatch):
    for directory in ".local/share/firebreak", "xdg/firebreak", "variable", "argument":
        dev(home / directory, directory)
    assert find().token == ".local/share/firebreak"
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "xdg"))
    assert find().token == "xdg/firebreak"
    monkeypatch.setenv("FIREBREAK_DATA_DIR", str(home / "variable"))
    assert find().token == "variable"
    assert find(data_dir=home / "argument").token == "argument"


def test_each_part_is_overridden_by_itself(home, monkeypatch):
    dev(home / ".local/share/firebreak", "dev's")
    monkeypatch.setenv("FIREBREAK_TOKEN", "variable\n")
    assert find() == _config.Config(("127.0.0.1:1",), "variable", PEM, "")
    (home / "ca.pem").write_text(PEM * 2)
    monkeypatch.setenv("FIREBREAK_CA", str(home / "ca.pem"))
    monkeypatch.setenv("FIREBREAK_ADDR", "a.test:1, [::1]:2")
    monkeypatch.setenv("FIREBREAK_TENANT", "acme")
    assert find(token="argument") == _config.Config(("a.test:1", "[::1]:2"), "argument", PEM * 2, "acme")
    assert "variable" not in repr(find())


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({}, "start `firebreak dev`"),
        ({"address": "https://a.test", "token": "t"}, "not HOST:PORT"),
        ({"address": "a.test:1", "token": "t\r\nx: y"}, "the token has"),
        ({"address": "a.test:1", "token": "t", "ca": "missing.pem"}, "reading the CA"),
        ({"address": "a.test:1", "token": "t", "ca": "-----BEGIN KEY"}, "no PEM certificate"),
    ],
)
def test_a_bad_setting_is_named(given, said):
    with pytest.raises(errors.ConfigurationError, match=said):
        Firebreak(**given)


def test_a_firebreak_that_never_answered_is_not_waited_for():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        client = Firebreak(address=address, token="t", patience_seconds=1e9)
        with client, pytest.raises(errors.UnreachableError, match=address):
            client.sandboxes.create("any")
