import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from firebreak import Firebreak, errors, v1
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
    argv = ["env", "--default-signal=INT", Path(sys.executable).with_name("inspect"), *args]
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
def stuck(home, eventually):
    with evaluate("stuck") as run:
        try:
            eventually(lambda: (home / "started").exists() or run.poll() is not None)
            assert states() == [RUNNING]
            yield run
        finally:
            run.kill()


def test_interrupted_by_ctrl_c(stuck):
    stuck.send_signal(signal.SIGINT)
    stuck.wait()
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
