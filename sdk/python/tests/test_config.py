import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from firebreak import Firebreak, _config, errors

CLI = Path(__file__).parents[3] / "bin/firebreak"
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


def find(address="", token="", ca="", tenant="", data_dir="", context=""):
    return _config.find(address, token, ca, tenant, data_dir, context)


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


@pytest.fixture
def contexts(home):
    """The CLI's own file, in which prod is current. Nothing is sent to these addresses."""
    dev(home / ".local/share/firebreak", "dev's")
    for args, token in [
        ("set prod --address prod.test:1 --tenant acme --token-file -", "prod's"),
        ("set other --address other.test:1 --token-file -", "other's"),
        ("set bare --address bare.test:1", ""),
        ("use prod", ""),
    ]:
        subprocess.run([CLI, "context", *args.split()], input=token, text=True, check=True)
    return home / ".config/firebreak/contexts.json"


def test_a_context_is_chosen_as_the_cli_chooses(contexts, home, monkeypatch):
    local = str(home / ".local/share/firebreak")
    assert find() == _config.Config(("prod.test:1",), "prod's", "", "acme")
    for arguments, variables, wanted in [
        ({}, {"CONTEXT": "other"}, "other.test:1 other's"),
        ({}, {"CONTEXT": "other", "TOKEN": "t"}, "other.test:1 t"),
        ({}, {"CONTEXT": "other", "DATA_DIR": local}, "other.test:1 other's"),
        ({}, {"CONTEXT": "dev"}, "127.0.0.1:1 dev's"),
        ({}, {"DATA_DIR": local, "TOKEN": "t"}, "127.0.0.1:1 t"),
        ({}, {"ADDR": "prod.test:1"}, "prod.test:1 prod's"),
        ({}, {"ADDR": "a.test:1", "TOKEN": "t"}, "a.test:1 t"),
        ({"context": "other"}, {"CONTEXT": "prod", "TOKEN": "t"}, "other.test:1 other's"),
        ({"context": "other"}, {"ADDR": "a.test:1", "TOKEN": "t"}, "other.test:1 other's"),
        ({"context": "other", "token": "t"}, {}, "other.test:1 t"),
        ({"data_dir": local}, {"CONTEXT": "other", "TOKEN": "t"}, "127.0.0.1:1 dev's"),
        ({}, {"ADDR": "a.test:1"}, "whose token goes nowhere else"),
        ({"address": "a.test:1"}, {}, "whose token goes nowhere else"),
        ({}, {"TOKEN": "t"}, "may not be for the context prod"),
        ({"token": "t"}, {}, "may not be for the context prod"),
        ({"context": "other"}, {"TOKEN": "t"}, "may not be for the context other"),
        ({"context": "bare"}, {}, "bare has no token"),
        ({"context": "none"}, {}, "no context 'none'"),
        ({"context": "other", "data_dir": local}, {}, "give one of them"),
        ({"context": "other", "address": "a.test:1", "token": "t"}, {}, "give one of them"),
    ]:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv("FIREBREAK_" + name, value)
            try:
                config = find(**arguments)
                assert f"{config.addresses[0]} {config.token}" == wanted, (arguments, variables)
            except errors.ConfigurationError as error:
                assert wanted in str(error), (arguments, variables)


def test_a_file_of_contexts_that_cannot_be_trusted_is_not_passed_over(contexts):
    contexts.chmod(0o640)
    with pytest.raises(errors.ConfigurationError, match="chmod 600"):
        find()
    contexts.chmod(0o600)
    for text, said in {'{"version": 2}': "version 2", "{": "mend it", '{"version": 1}': "lacks"}.items():
        contexts.write_text(text)
        with pytest.raises(errors.ConfigurationError, match=said):
            find()
    assert find(context="dev").token == "dev's"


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
