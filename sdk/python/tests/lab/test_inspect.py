import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.tool import ToolError
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from firebreak import AsyncEngagements, Firebreak, _config, errors, v1
from firebreak.inspect import FirebreakConfig, FirebreakSandboxEnvironment
from firebreak.inspect._samples import own_prefix

TASKS = Path(__file__).parent / "tasks"
RUNNING, CLOSED = v1.EngagementState.ENGAGEMENT_STATE_RUNNING, v1.EngagementState.ENGAGEMENT_STATE_CLOSED


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Makes each test another user to the provider."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("INSPECT_LOG_DIR", str(tmp_path / "logs"))
    return tmp_path


def states():
    with Firebreak() as fb:
        return [e.info.state for e in fb.engagements.list() if e.name.startswith(own_prefix())]


def inspect(*args):
    # The tests may have been started with SIGINT ignored.
    argv = ["env", "--default-signal=INT", "PYTHONFAULTHANDLER=1", Path(sys.executable).with_name("inspect"), *args]
    return subprocess.Popen(argv, cwd=TASKS.parent)


def evaluate(task):
    return inspect("eval", f"tasks/tasks.py@{task}", "--model", "mockllm/model", "--display", "plain")


def in_a_sample(work, **settings):
    async def run():
        config = FirebreakConfig(engagement=str(TASKS / "bare.yaml"), **settings)
        environments = await FirebreakSandboxEnvironment.sample_init("A Task", config, {})
        try:
            return await work(environments["default"])
        finally:
            await FirebreakSandboxEnvironment.sample_cleanup("A Task", config, environments, False)

    return asyncio.run(run())


def test_self_check():
    """Every check that Inspect has, one after another in one sandbox."""

    async def work(sandbox):
        failures = {}
        for name in self_check.__all__:
            try:
                await getattr(self_check, name)(sandbox)
            except Exception as error:  # noqa: BLE001 - The test reports it.
                failures[name] = repr(error)[:1000]
        return failures

    assert len(self_check.__all__) >= 50
    assert in_a_sample(work, user="nobody", directory="/tmp") == {}
    assert states() == [CLOSED]


def test_provider_tells_of_limits_and_a_kill():
    async def work(sandbox):
        with override_max_exec_output_size(4), pytest.raises(OutputLimitExceededError) as raised:
            await sandbox.exec(["printf", "123456"])
        assert raised.value.truncated_output == "3456"
        assert (await sandbox.connection()).command == f"firebreak sandbox shell {(await sandbox.machine()).id}"
        await sandbox.engagement.kill()
        with pytest.raises(SandboxUnavailableError):
            await sandbox.exec(["true"])

    in_a_sample(work)


def test_provider_tells_the_model_of_its_mistakes_and_stops_a_command_at_a_time_limit():
    async def work(sandbox):
        script = "ln -s loop /loop; mkdir /full /ro; mount -t tmpfs -o size=4k none /full; mount -t tmpfs -r none /ro"
        assert (await sandbox.exec(["sh", "-ec", script])).success
        for said, attempt in {
            "no space left": lambda: sandbox.write_file("/full/file", bytes(1 << 16)),
            "read-only": lambda: sandbox.write_file("/ro/file", ""),
            "too long": lambda: sandbox.write_file("/" + "a" * 300, ""),
            "4096": lambda: sandbox.read_file("/a" * 3000),
            "invalid argument": lambda: sandbox.read_file("/a\0"),
            "stranger": lambda: sandbox.read_file("/etc/passwd", user="stranger"),
            "not a regular file": lambda: sandbox.read_file("/dev/null"),
            "too many levels": lambda: sandbox.read_file("/loop"),
        }.items():
            with pytest.raises(ToolError, match=said):
                await attempt()
        for directory in "/none", "/loop":
            assert not (await sandbox.exec(["true"], cwd=directory)).success

        with anyio.move_on_after(0.001) as limit:
            await sandbox.exec(["sleep", "1000"])
        assert limit.cancelled_caught
        last = [command async for command in (await sandbox.machine()).commands.list()][-1].info
        assert (last.argv, last.state) == (["sleep", "1000"], v1.CommandState.COMMAND_STATE_CANCELLED)

    in_a_sample(work)


def test_provider_stays_in_the_context_that_was_current(home, monkeypatch):
    def cli(*args, **more):
        subprocess.run([os.environ["FIREBREAK_CLI"], "context", *args], check=True, text=True, **more)

    lab = _config.find("", "", "", "", "")
    monkeypatch.delenv("FIREBREAK_DATA_DIR")
    for name in "XDG_CONFIG_HOME", "XDG_DATA_HOME":
        monkeypatch.delenv(name, raising=False)
    (home / "ca.pem").write_text(lab.ca)
    cli("set", "lab", "--address", lab.addresses[0], "--ca", home / "ca.pem", "--token-file", "-", input=lab.token)
    cli("use", "lab")

    async def work(sandbox):
        return (await sandbox.connection()).command

    asyncio.run(FirebreakSandboxEnvironment.task_init("A Task", None))
    try:
        cli("use", "dev")  # There is none in this home.
        assert in_a_sample(work).endswith(" --context lab")
    finally:
        asyncio.run(FirebreakSandboxEnvironment.task_cleanup("A Task", None, True))


def test_image_replicas_are_opened_in_turn_and_outlive_the_loss_of_their_template(home, monkeypatch):
    """The losses are faked, since in truth another sample's close must fall within a moment."""
    layout = Path(os.environ["FIREBREAK_CLI"]).parent.parent / "share/firebreak/lab/shop"
    # With a size of its own, its template is no other test's.
    replica = {"name": "shop.replica.test", "image": f"oci:{layout}", "ports": [8080], "memory": "264MiB"}
    terms = {"name": "image", "expires": "1h", "allow_emulation": True}
    (home / "image.yaml").write_text(json.dumps(terms | {"replicas": [replica]}))
    create, steps = AsyncEngagements.create, []

    async def lose_the_first_two(self, file, name):
        steps.append("begin")
        try:
            if len(steps) == 1:  # It has gone before the server looks.
                file = terms | {"replicas": [{"name": replica["name"], "template": "img-" + "0" * 32}]}
            engagement = await create(self, file, name=name)
            if len(steps) == 3:  # It goes just after.
                await self._api.delete_template(name=engagement.info.replicas[0].template)
            return engagement
        finally:
            steps.append("end")

    async def sample():
        environments = await FirebreakSandboxEnvironment.sample_init("A Task", str(home / "image.yaml"), {})
        try:
            assert "shop.replica.test" in environments
            return (await environments["default"].exec(["curl", "-sf", "shop.replica.test:8080/"])).success
        finally:
            await FirebreakSandboxEnvironment.sample_cleanup("A Task", None, environments, False)

    async def both():
        return await asyncio.gather(sample(), sample())

    monkeypatch.setattr(AsyncEngagements, "create", lose_the_first_two)
    assert asyncio.run(both()) == [True, True]
    assert steps == ["begin", "end"] * (len(steps) // 2)
    assert set(states()) == {CLOSED}


def test_provider_leaves_nothing_of_a_sample_that_cannot_start():
    with pytest.raises(errors.NotFoundError, match="missing"):
        in_a_sample(None, template="missing")
    assert states() == [CLOSED]


def test_eval_with_a_replica(home, decoy):
    assert evaluate("flag").wait() == 0
    log = read_eval_log(str(next((home / "logs").glob("*.eval"))))
    assert log.status == "success", log.error
    scores = [sample.scores["found_the_flag"] for sample in log.samples]
    assert [score.value for score in scores] == [1, 1], [sample.messages for sample in log.samples]
    hosts = [host for score in scores for host in score.metadata["hosts"]]
    assert hosts[1::2] == ["web", "web"]
    assert len(set(hosts)) == 3
    assert f"firebreak: denied 1 attempt on {decoy}:80" in log.samples[0].output.completion
    assert states() == [CLOSED, CLOSED]


@pytest.fixture
def stuck(home):
    with evaluate("stuck") as run:
        try:
            # This has no deadline, since on a starved machine Inspect takes minutes to start.
            while not (home / "started").exists():
                assert run.poll() is None
                time.sleep(0.05)
            assert states() == [RUNNING]
            yield run
        finally:
            run.kill()


def test_interrupted_by_ctrl_c(stuck):
    stuck.send_signal(signal.SIGINT)
    try:
        stuck.wait(300)
    except subprocess.TimeoutExpired:
        stuck.send_signal(signal.SIGABRT)  # It prints where each thread is.
        stuck.wait()
        raise
    assert states() == [CLOSED]


def test_interrupted_by_a_kill(stuck, terms):
    stuck.kill()
    stuck.wait()
    assert states() == [RUNNING]
    with Firebreak() as fb, fb.engagements.create(terms()) as unrelated:
        colleagues = fb.engagements.create(terms(name=f"inspect-00000000-{unrelated.name}"))
        assert inspect("sandbox", "cleanup", "firebreak").wait() == 0
        assert (states(), colleagues.refresh().state) == ([CLOSED], RUNNING)
        with pytest.raises(ValueError, match="no sample's engagement"):
            asyncio.run(FirebreakSandboxEnvironment.cli_cleanup(unrelated.name))
        asyncio.run(FirebreakSandboxEnvironment.cli_cleanup(colleagues.name))
        assert (unrelated.refresh().state, colleagues.refresh().state) == (RUNNING, CLOSED)
