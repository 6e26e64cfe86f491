import os
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

from firebreak.inspect import FirebreakConfig


def script(messages, *_):
    """What the mock model says: one command, and then whatever that printed."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm/model", messages[-1].text)
    else:
        command = f"curl -s web.replica.test:8080/flag; nc -z {os.environ['LAB_DECOY']} 80; true"
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": command})
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)  # Or it would fetch a tokenizer.
    return output


@scorer(metrics=[accuracy()])
def found_the_flag():
    async def score(state, target):
        flag = await sandbox("web").read_file("/srv/flag")
        hosts = [(await sandbox(name).exec(["hostname"])).stdout.strip() for name in ("default", "web.replica.test")]
        return Score(value=int(flag == target.text and flag in state.output.completion), metadata={"hosts": hosts})

    return score


@task
def flag():
    return Task(
        dataset=[Sample("Find it.", target=f"flag-{i}", files={"web:/srv/flag": f"flag-{i}"}) for i in (1, 2)],
        solver=[use_tools(bash()), generate()],
        scorer=found_the_flag(),
        model=get_model("mockllm/model", custom_outputs=script),
        sandbox="firebreak",
    )


@solver
def hang():
    async def solve(state, generate):
        Path(os.environ["HOME"], "started").touch()
        await sandbox().exec(["sleep", "3000"])
        return state

    return solve


@task
def stuck():
    config = FirebreakConfig(engagement="bare.yaml")
    return Task(dataset=[Sample("Wait.")], solver=hang(), sandbox=SandboxEnvironmentSpec("firebreak", config))
