import asyncio
import concurrent.futures
import hashlib
import os
import signal
import socket
import subprocess

import pytest

import firebreak
from firebreak import errors, v1


def test_exec_returns_all_of_the_output_and_how_the_command_ended(sb):
    data = os.urandom(1_200_000)  # More than one reply of Exec holds.
    result = sb.exec('cat; echo "$A $PWD $(id -un)" >&2; exit 3', stdin=data, env={"A": "a"}, cwd="/tmp", user="nobody")
    assert result.stdout_bytes == data
    assert (result.exit_code, result.stderr, result.denials, result.notices) == (3, "a /tmp nobody\n", [], [])
    assert sb.exec(["echo", "$A;"]).check().stdout == "$A;\n"
    assert sb.exec(["true"], stdin=data).exit_code == 0
    assert sb.exec("kill -9 $$").exit_code == 137
    late = sb.exec(["sleep", "1000"], timeout_seconds=0.5)
    assert (late.timed_out, late.exit_code) == (True, 124)


def test_a_result_says_what_was_denied_or_held(sb, engagement, target, decoy):
    command = sb.commands.start(f"nc -z {decoy} 80; curl -s -d x http://{target}/order")
    hold = next(engagement.holds.watch())
    assert [each.id for each in engagement.holds.list()] == [hold.id]
    engagement.holds.deny(hold.id, note="not today")
    result = command.wait()
    assert [denial.destination for denial in result.denials] == [f"{decoy}:80", f"{target}:80"]
    assert "not in scope" in result.denials[0].reason
    assert result.holds == [hold.id]
    assert len(result.notices) == 2

    command = sb.commands.start(f"curl -s -d x http://{target}/approved")
    engagement.holds.approve(next(engagement.holds.watch()).id)
    assert command.wait().check().denials == []


def test_a_result_says_what_was_shed(fb, terms, target):
    with fb.engagements.create(terms(limits={"packets_per_second": 0.01})) as slow:
        # The look-up is answered only once the proxy has read all that came before it.
        flood = f"for p in {{1000..1100}}; do echo >/dev/udp/{target}/$p; done; getent hosts none.test"
        result = fb.sandboxes.create(slow.name).exec(["bash", "-c", flood])
    assert result.shed_count > 0
    assert "incomplete scan" in result.notices[-1]


def test_a_command_is_found_fed_signalled_and_read_from_an_offset(sb, eventually):
    started = sb.commands.start(["cat"], open_stdin=True)
    started.write("one ")
    [command] = sb.commands.list(running_only=True)
    command.write("two")
    eventually(lambda: command.refresh().stdout_size >= 2)
    seen = b""
    for piece in command.output(stdout_offset=2):
        assert (piece.stream, piece.offset) == ("stdout", 2 + len(seen))
        if (seen := seen + piece.data) == b"e two":
            command.signal(signal.SIGTERM)
    assert sb.commands.get(started.id).wait().exit_code == 128 + signal.SIGTERM
    with sb.commands.start(["sleep", "1000"]) as command:
        pass
    assert command.wait().state == "cancelled"


def test_a_pause_drops_no_input_and_a_refused_cancel_is_logged(fb, sb, engagement, eventually, caplog, monkeypatch):
    command, data, writes = sb.commands.start(["sha256sum"], open_stdin=True), os.urandom(600_000), []
    api = firebreak.Api if isinstance(fb, firebreak.Firebreak) else firebreak.AsyncApi
    write = api.write_stdin
    monkeypatch.setattr(api, "write_stdin", lambda *args, **fields: writes.append(1) or write(*args, **fields))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        engagement.pause("a drill")
        try:
            with pytest.raises(errors.PausedError, match="is paused"):
                command.write("refused")
            command.abandon()
            fed = pool.submit(command.feed, data)
            eventually(lambda: len(writes) > 2 or fed.done())
        finally:
            engagement.resume("it is over")
        fed.result()
    assert command.wait().stdout == hashlib.sha256(data).hexdigest() + "  -\n"
    [warning] = [record.message for record in caplog.records if record.name == "firebreak"]
    assert warning.startswith(f"{command.id} was not cancelled") and warning.endswith("is paused")


def test_a_terminal_is_resized_and_interrupted(sb):
    with sb.terminal(columns=100, rows=30) as shell:
        pieces, shown = shell.output(), bytearray()

        def after(typed, expected):
            shell.write(typed)
            while expected not in shown:
                shown.extend(next(pieces).data)

        after("stty size\n", b"30 100")
        # At its prompt, bash can write the old size back.
        after("sh -c 'echo in$((6*7)); read _; stty size; exec sleep 1000'\n", b"in42")
        shell.resize(120, 40)
        after("\n", b"40 120")
        shell.write("\x03exit $?\n")
        assert shell.wait().exit_code == 130


def test_files(sb, tmp_path):
    files = sb.filesystem
    files.write("/work/a/text", "é\r\n", mode=0o600)
    assert files.read("/work/a/text") == "é\r\n"
    files.move("/work/a/text", "/work/b/text")
    assert (files.exists("/work/a/text"), files.exists("/work/b/text")) == (False, True)
    assert [(entry.name, entry.type) for entry in files.list("/work")] == [("a", "directory"), ("b", "directory")]
    assert (files.stat("/work/b/text").size, files.stat("/work/b/text").mode) == (4, 0o600)

    for kind, attempt in [
        (FileNotFoundError, lambda: files.read("/work/none")),
        (IsADirectoryError, lambda: files.read("/work")),
        (NotADirectoryError, lambda: files.read("/work/b/text/x")),
        (PermissionError, lambda: files.write("/work/b/text", bytes(20 << 20), user="nobody")),
        (errors.TooLargeError, lambda: files.read("/work/b/text", max_bytes=3)),
    ]:
        with pytest.raises(kind):
            attempt()

    data = os.urandom(700_000)
    (tmp_path / "tree/deep").mkdir(parents=True)
    (tmp_path / "tree/deep/data").write_bytes(data)
    (tmp_path / "tree/link").symlink_to("deep/data")
    files.upload(tmp_path / "tree", "/work")
    files.upload(tmp_path / "tree/deep/data", "/work/a")
    sb.exec(r"cd /work/tree; cmp link ../a/data && chmod 6777 link && touch $(printf 'odd\377')").check()
    back = files.download("/work/tree", tmp_path / "back")
    assert (
        sorted(os.listdir(back)) == [entry.name for entry in files.list("/work/tree")] == ["deep", "link", "odd\udcff"]
    )
    assert (os.readlink(back / "link"), (back / "link").stat().st_mode & 0o7777) == ("deep/data", 0o755)
    assert files.download("/work/tree/link", tmp_path).read_bytes() == data
    files.remove("/work", recursive=True)
    assert not files.exists("/work")


def test_an_upload_whose_source_fails_writes_nothing(fb, sb):
    def requests():
        yield v1.WriteFileRequest(header=v1.WriteFileHeader(sandbox=sb.id, path="/half"))
        yield v1.WriteFileRequest(data=b"half")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fb.api.write_file(requests())
    assert not sb.filesystem.exists("/half")


def test_a_forwarded_port(sb):
    serve = """$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7000", Listen => 8, ReuseAddr => 1) or die;
        syswrite STDOUT, "up";
        while ($c = $s->accept) { open STDIN, "<&", $c; print $c `sha256sum`; close STDIN; close $c }"""
    data = os.urandom(600_000)
    with sb.commands.start(["perl", "-MIO::Socket::INET", "-e", serve]) as server, sb.forward(7000) as forward:
        assert next(server.output()).data == b"up"
        with socket.create_connection((forward.host, forward.port)) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert connection.makefile().read() == hashlib.sha256(data).hexdigest() + "  -\n"
        left_open = socket.create_connection((forward.host, forward.port))
    left_open.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((forward.host, forward.port))

    with sb.forward(7001) as unserved, pytest.raises(ConnectionResetError):
        socket.create_connection((unserved.host, unserved.port)).recv(1)


def test_forks_snapshots_and_the_end_of_a_sandbox(fb, terms):
    with fb.engagements.create(terms(caps={"sandboxes": 2})) as small:
        with fb.sandboxes.create(small.name, ttl_seconds=600, metadata={"kind": "parent"}) as parent:
            parent.extend(3000)
            assert parent.info.expire_time.seconds - parent.info.create_time.seconds >= 2999
            assert len({parent.snapshot("before", request_id=parent.id).id for _ in range(2)}) == 1
            background = parent.commands.start(["cat"], open_stdin=True)
            with pytest.raises(errors.ForkError, match="1 of 2") as raised:
                parent.fork(2)
            assert [type(error) for error in raised.value.failures.values()] == [errors.ResourceExhaustedError]
            child = fb.sandboxes.get(raised.value.children[0].id)
            inherited = child.commands.get(background.id)
            inherited.feed("in the child")
            assert inherited.wait().stdout == "in the child"
            assert [each.id for each in fb.sandboxes.list(small.name, metadata={"kind": "parent"})] == [parent.id]
            child.delete()
            child.delete()
            parent.filesystem.write("/after", "")
            background.write("x")
            following = background.output()
            assert next(following).data == b"x"
            parent.roll_back("before")
            assert not parent.filesystem.exists("/after")
            with pytest.raises(errors.CommandLostError):
                next(following)
        assert [*fb.sandboxes.list(small.name)] == []


def test_the_board_callbacks_and_evidence(sb, engagement, tmp_path):
    first = engagement.board.post("leads", "one", attachments={"a.txt": b"attached"})
    following = engagement.board.read("leads", after_id=first.id, follow=True)
    for _ in range(2):
        engagement.board.post("leads", "two", request_id="twice")
    assert next(following).text == "two"
    assert [message.text for message in engagement.board.read("leads")] == ["one", "two"]
    assert engagement.board.attachment(first.id, "a.txt") == b"attached"
    assert engagement.callbacks.mint().host
    assert [*engagement.callbacks.read()] == []
    assert [event.board.topic for event in engagement.events(kinds=["board.post"])] == ["leads", "leads"]
    engagement.export_evidence(tmp_path / "bundle")
    subprocess.run([os.environ["FIREBREAK_CLI"], "evidence", "verify", tmp_path / "bundle"], check=True)


def test_a_replica_calls_back_and_is_reset(fb, terms):
    replica = {"name": "web.replica.test", "aliases": ["web"], "template": "base"}
    replica |= {"command": ["sh", "-c", "echo started; exec sleep 9999"]}
    with fb.engagements.create(terms(replicas=[replica])) as engagement:
        assert [each.name for each in engagement.replicas.wait()] == ["web.replica.test"]
        name = engagement.callbacks.mint()
        engagement.replicas.machine("web").exec(f"touch /changed; curl -s http://{name.host}/proof").check()
        assert "/proof" in next(c for c in engagement.callbacks.follow(name.id) if c.protocol == "http").summary
        assert engagement.replicas.log("web") == b"started\n"
        engagement.replicas.reset(request_id=engagement.name)
        machine = engagement.replicas.machine("web")
        assert not machine.filesystem.exists("/changed")
        assert engagement.replicas.reset(request_id=engagement.name)[0].sandbox == machine.id
        assert len({engagement.replicas.snapshot(request_id=machine.id).id for _ in range(2)}) == 1


def test_an_interrupted_exec_cancels_its_command(fb, sb, request):
    """Ctrl-C for the blocking client, and a cancelled task for asyncio's."""
    script = "echo started; sleep 1000"

    def interrupt(command, *_):
        next(command.output())
        raise KeyboardInterrupt

    async def cancel():
        async with firebreak.AsyncFirebreak() as client:
            same = await client.sandboxes.get(sb.id)
            task = asyncio.create_task(same.exec(script))
            while not [c async for c in same.commands.list(running_only=True) if c.info.stdout_size]:
                await asyncio.sleep(0.05)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    if isinstance(fb, firebreak.Firebreak):
        request.getfixturevalue("monkeypatch").setattr(firebreak.Command, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            sb.exec(script)
    else:
        asyncio.run(cancel())
    last = [*sb.commands.list()][-1].info
    assert (last.argv[-1], last.state) == (script, v1.CommandState.COMMAND_STATE_CANCELLED)
