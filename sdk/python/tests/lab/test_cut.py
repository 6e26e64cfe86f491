"""A relay on loopback cuts the client's real connection, most often after a call's effect and before its reply."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import os
import signal
import socket
import threading

import anyio
import pytest

from firebreak import AsyncFirebreak, Firebreak, _config, errors, v1


class Relay:
    def __init__(self):
        host, _, port = _config.find("", "", "", "", "").addresses[0].rpartition(":")
        self._server = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.deaf = False
        self.flowing = threading.Event()
        """While it is clear, replies wait."""
        self.flowing.set()
        self.on_reply = lambda size: None
        self.connections = 0
        self._ends = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._server)
                self.connections += 1
                self._ends += [client, server]
                for way in (client, server, False), (server, client, True):
                    threading.Thread(target=self._copy, args=way, daemon=True).start()

    def _copy(self, source, to, replies):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if replies:
                    self.flowing.wait()
                    self.on_reply(len(data))
                if not (replies and self.deaf):
                    to.sendall(data)

    def cut(self):
        ends, self._ends = self._ends, []
        for end in ends[1::2] + ends[::2]:  # The client is the last to know, and may be back at once.
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            self.deaf = False

    def close(self):
        self.flowing.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as relay:
        yield relay


@pytest.fixture
def far(connect, relay):
    client = connect(address=relay.address)
    client.api.get_tenant()
    return client


@pytest.fixture
def unanswered(relay, eventually):
    def unanswered(call, has_had_its_effect):
        relay.deaf = True
        with concurrent.futures.ThreadPoolExecutor() as pool:
            reply = pool.submit(call)
            try:
                eventually(has_had_its_effect)
                assert not reply.done()
            finally:
                relay.cut()
            return reply.result()

    return unanswered


def test_a_create_and_a_fork_make_nothing_twice(fb, far, engagement, unanswered):
    def made(kind):
        return sorted(each.id for each in fb.sandboxes.list(engagement.name, metadata={"cut": kind}))

    parent = unanswered(lambda: far.sandboxes.create(engagement.name, metadata={"cut": "a"}), lambda: made("a"))
    assert made("a") == [parent.id]
    children = unanswered(lambda: parent.fork(2, metadata={"cut": "b"}), lambda: made("b"))
    assert len(children) == 2
    assert made("b") == sorted(child.id for child in children)
    for child in children:
        child.delete()
    unanswered(parent.delete, lambda: not made("a"))


def test_a_command_runs_once_and_gets_its_input_once(far, sb, unanswered):
    same = far.sandboxes.get(sb.id)
    result = unanswered(lambda: same.exec("echo ran >>/runs; cat /runs"), lambda: sb.filesystem.exists("/runs"))
    assert result.stdout == sb.filesystem.read("/runs") == "ran\n"

    command = same.commands.start(["cat"], open_stdin=True)
    command.write("one ")
    unanswered(lambda: command.write("two "), lambda: sb.commands.get(command.id).info.stdin_size == 8)
    command.feed("three")
    assert command.wait().stdout == "one two three"


def test_output_goes_on_with_the_exact_bytes(far, sb, relay):
    size = int(os.environ["LAB_OUTPUT_BYTES"])
    # It stays running until the last cut, so that no buffer can have held the whole stream.
    script = f"head -c {size} /dev/urandom | tee /sent; sha256sum </sent >&2; rm /sent; read _"
    command = far.sandboxes.get(sb.id).commands.start(script, open_stdin=True)
    digest, stderr, cuts = hashlib.sha256(), b"", [size // 3, 2 * size // 3]
    for piece in command.output():
        if piece.stream == "stderr":
            stderr += piece.data
            continue
        digest.update(piece.data)
        if cuts and piece.offset >= cuts[0]:
            del cuts[0]
            relay.cut()
            if not cuts:
                sb.commands.get(command.id).close_stdin()
    assert stderr.decode() == digest.hexdigest() + "  -\n"
    assert (command.info.stdout_size, relay.connections > 1) == (size, True)


def test_a_read_begins_again_and_keeps_nothing_of_the_first_try(far, sb, relay):
    sb.filesystem.write("/changing", bytes(3 << 20))
    relayed = 0

    def shrink_and_cut(size):
        nonlocal relayed
        if (relayed := relayed + size) > 2 << 20:
            relay.on_reply = lambda size: None
            sb.filesystem.write("/changing", "short")
            relay.cut()

    relay.on_reply = shrink_and_cut
    data = far.sandboxes.get(sb.id).filesystem.read_bytes("/changing")
    assert (len(data), data[:5]) == (5, b"short")


def test_events_and_callbacks_go_on_with_none_repeated(fb, far, terms, relay):
    replica = {"name": "web.replica.test", "template": "base", "command": ["sleep", "9999"]}
    with fb.engagements.create(terms(replicas=[replica])) as near:
        near.replicas.wait()
        same, host = far.engagements.get(near.name), near.callbacks.mint().host
        caller = near.replicas.machine(replica["name"])
        events = same.events(kinds=["board.post"], follow=True)
        callbacks = (callback for callback in same.callbacks.follow() if callback.protocol == "http")
        for word in "before", "after":
            near.board.post(word, "text")
            caller.exec(["curl", "-s", f"http://{host}/{word}"]).check()
            assert next(events).board.topic == word
            assert f"/{word}" in next(callbacks).summary
            relay.cut()


def test_a_directory_in_doubt_is_not_uploaded_again(far, sb, unanswered, tmp_path):
    (tmp_path / "file").touch()
    files = far.sandboxes.get(sb.id).filesystem
    files.write("/warm", "")  # With asyncio, uploads have a connection of their own.
    with pytest.raises(errors.UnavailableError):
        unanswered(lambda: files.upload(tmp_path, "/once"), lambda: sb.filesystem.exists("/once/file"))
    assert [entry.name for entry in sb.filesystem.list("/once")] == ["file"]


def test_a_command_is_cancelled_by_an_interrupt_before_its_start_is_answered(fb, sb, relay, eventually):
    """Ctrl-C for the blocking client, and for asyncio's a cancel scope, which is what Inspect's time limit is."""
    argv = ["sleep", "1234"]

    def states():
        return [command.info.state for command in sb.commands.list() if command.info.argv == argv]

    def interrupt(*_):
        relay.flowing.set()
        raise KeyboardInterrupt

    async def cancel():
        async with AsyncFirebreak(address=relay.address) as client:
            same = await client.sandboxes.get(sb.id)
            relay.flowing.clear()
            with anyio.move_on_after(0.05) as limit:  # It ends any call, and knows the cancellation for its own.
                await same.refresh()
            assert limit.cancelled_caught
            with anyio.CancelScope() as scope:
                started = asyncio.create_task(asyncio.to_thread(eventually, states))
                started.add_done_callback(lambda _: scope.cancel())
                await same.exec(argv)
            assert scope.cancelled_caught
            relay.flowing.set()

    if isinstance(fb, Firebreak):
        before, main = signal.signal(signal.SIGINT, interrupt), threading.get_ident()
        with Firebreak(address=relay.address) as client, pytest.raises(KeyboardInterrupt):
            same = client.sandboxes.get(sb.id)
            relay.flowing.clear()
            threading.Thread(target=lambda: eventually(states) and signal.pthread_kill(main, signal.SIGINT)).start()
            same.exec(argv)
        signal.signal(signal.SIGINT, before)
    else:
        asyncio.run(cancel())
    assert states() == [v1.CommandState.COMMAND_STATE_CANCELLED]


def test_a_call_in_doubt_that_is_not_safe_to_repeat_is_not(fb, far, engagement, unanswered):
    def names():
        return [*fb.api.list_callback_names_all(engagement=engagement.name)]

    before = len(names())
    with pytest.raises(errors.UnavailableError):
        unanswered(lambda: far.api.create_callback_name(engagement=engagement.name), lambda: len(names()) > before)
    assert len(names()) == before + 1


def test_the_next_address_is_used_and_patience_ends(connect, relay):
    with contextlib.closing(Relay()) as second:
        client = connect(address=f"{relay.address},{second.address}")
        client.api.get_tenant()
        assert (relay.connections, second.connections) == (1, 0)
        relay.close()
        client.api.get_tenant()
        assert second.connections == 1
    with pytest.raises(errors.UnavailableError):
        client.api.with_options(patience_seconds=0.3).get_tenant()
