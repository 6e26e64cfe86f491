"""These tests need a lab with Firebreak in it. test/python_test.go and test/inspect_test.go make one, and run them."""

import asyncio
import contextlib
import inspect
import os
import secrets
import threading
import time

import pytest

import firebreak


class Driven:
    """Lets blocking code use an object of the asyncio client's, so that one test serves both clients."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def _run(self, work, *args, **kwargs):
        async def run():
            result = work(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return self._wrap(asyncio.run_coroutine_threadsafe(run(), self._loop).result())

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(each) for each in value]
        ours = type(value).__module__.startswith("firebreak._async") or inspect.isasyncgen(value)
        return Driven(value, self._loop) if ours or inspect.ismethod(value) else value

    def __getattr__(self, name):
        return self._wrap(getattr(self._target, name))

    def __call__(self, *args, **kwargs):
        return self._run(self._target, *args, **kwargs)

    def __enter__(self):
        return self._run(self._target.__aenter__)

    def __exit__(self, *error):
        return self._run(self._target.__aexit__, *error)

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._run(self._target.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(scope="session", params=["blocking", "asyncio"])
def connect(request):
    """Makes clients of one kind, and closes them at the end."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with contextlib.ExitStack() as clients:

        def make(**settings):
            if request.param == "blocking":
                return clients.enter_context(firebreak.Firebreak(**settings))
            return clients.enter_context(Driven(firebreak.AsyncFirebreak(**settings), loop))

        yield make


@pytest.fixture(scope="session")
def fb(connect):
    return connect()


@pytest.fixture(scope="session")
def target():
    """A lab host with a web server."""
    return os.environ["LAB_TARGET"]


@pytest.fixture(scope="session")
def decoy():
    """A lab host that must receive nothing."""
    return os.environ["LAB_DECOY"]


@pytest.fixture(scope="session")
def terms(target):
    def terms(**more):
        name = "py-" + secrets.token_hex(4)
        return {"name": name, "expires": "2h", "allow_emulation": True, "scope": {"include": [target]}, **more}

    return terms


@pytest.fixture(scope="session")
def engagement(fb, terms):
    with fb.engagements.create(terms()) as engagement:
        yield engagement


@pytest.fixture(scope="session")
def sb(fb, engagement):
    return fb.sandboxes.create(engagement.name, ttl_seconds=3600)


@pytest.fixture(scope="session")
def eventually():
    def eventually(condition):
        """Its deadline catches hangs, not slowness."""
        deadline = time.monotonic() + 300
        while not (result := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)
        return result

    return eventually
