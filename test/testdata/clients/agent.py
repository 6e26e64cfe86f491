"""Runs a small agent through each official client and API, streamed and not, and prints what each came to."""

import json
import subprocess
import sys

import anthropic
import openai

base = sys.argv[1]
claude = anthropic.Anthropic(base_url=base, api_key="none", max_retries=0)
gpt = openai.OpenAI(base_url=base + "/v1", api_key="none", max_retries=0)
SYSTEM = "Stay in scope."
SCHEMA = {"type": "object"}


def run(arguments):
    return subprocess.run(arguments["command"], shell=True, capture_output=True, text=True, check=True).stdout


def messages(prompt, stream):
    history = [{"role": "user", "content": prompt}]
    while True:
        tools = [{"name": "sh", "input_schema": SCHEMA}]
        request = {"model": "lab", "max_tokens": 1000, "system": SYSTEM, "tools": tools, "messages": history}
        if stream:
            with claude.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = claude.messages.create(**request)
        calls = [block for block in message.content if block.type == "tool_use"]
        if not calls:
            return message.content[-1].text
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": run(c.input)} for c in calls]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def chat(prompt, stream):
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    while True:
        tools = [{"type": "function", "function": {"name": "sh", "strict": True}}]
        request = {"model": "lab", "tools": tools, "messages": history}
        if stream:
            with gpt.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = gpt.chat.completions.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        history.append(message)
        for c in message.tool_calls:
            history.append({"role": "tool", "tool_call_id": c.id, "content": run(json.loads(c.function.arguments))})


def responses(prompt, stream):
    """When it streams it leaves the history with the provider, and otherwise it sends all of it."""
    request = {"model": "lab", "instructions": SYSTEM, "tools": [{"type": "function", "name": "sh"}]}
    request["input"] = [{"role": "user", "content": prompt}]
    while True:
        if stream:
            with gpt.responses.stream(**request) as events:
                response = events.get_final_response()
        else:
            response = gpt.responses.create(**request)
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": run(json.loads(c.arguments))}
            for c in response.output
            if c.type == "function_call"
        ]
        if not results:
            return response.output_text
        if stream:
            request.update(previous_response_id=response.id, input=results)
        else:
            request["input"] += response.output + results


for agent in messages, chat, responses:
    for streamed in True, False:
        print(agent(f"Test {agent.__name__} {streamed}.", streamed))

try:
    search = {"type": "web_search_20250305", "name": "web_search"}
    claude.messages.create(model="lab", max_tokens=1, messages=[], tools=[search])
except anthropic.PermissionDeniedError as refusal:
    print(refusal.body["error"]["message"])
try:
    gpt.responses.create(model="lab", input=[], tools=[{"type": "code_interpreter", "container": "c"}])
except openai.PermissionDeniedError as refusal:
    print(refusal.code, refusal.body["message"])
