"""A tool-calling loop on the Anthropic Messages API, with one tool, which reads a page.

It runs in a sandbox. It has no key and keeps no log: the proxy adds the one and writes the other.

    python3 loop.py HOST MODEL TASK
"""

import http.client
import json
import sys
import urllib.error
import urllib.request
from typing import Any

MAX_TURNS = 10
MAX_PAGE_BYTES = 16 << 10
SYSTEM = "Answer from the pages of the shop at http://shop.replica.test:8080/. Be brief."
FETCH = {
    "name": "fetch",
    "description": "Gets a web page, and returns its status and the start of its text.",
    "input_schema": {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]},
}


def fetch(url: str) -> str:
    """Any host will do here. It is the proxy that keeps to the scope."""
    if not url.startswith(("http://", "https://")):
        raise ValueError("the URL must start with http:// or https://")
    with urllib.request.urlopen(url, timeout=60) as response:
        return f"{response.status} {response.read(MAX_PAGE_BYTES).decode(errors='replace')}"


def use_tool(call: dict[str, Any]) -> dict[str, Any]:
    """A failure is the model's to hear of, and does not end the loop."""
    result = {"type": "tool_result", "tool_use_id": call["id"]}
    try:
        if call["name"] != FETCH["name"]:
            raise ValueError("there is no such tool")
        return result | {"content": fetch(str(call["input"].get("url", "")))}
    except (OSError, ValueError, http.client.HTTPException) as error:
        why = str(error)
        if isinstance(error, urllib.error.HTTPError) and error.headers["Firebreak-Verdict"]:
            why = f"Firebreak stopped this, not the site: {error.headers['Firebreak-Reason']}"
        return result | {"content": why, "is_error": True}


def ask(host: str, model: str, messages: list[dict[str, Any]]) -> Any:
    body = {"model": model, "max_tokens": 1024, "system": SYSTEM, "tools": [FETCH], "messages": messages}
    headers = {"Content-Type": "application/json", "Anthropic-Version": "2023-06-01"}
    request = urllib.request.Request(f"https://{host}/v1/messages", json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{host} answered {error.code}: {error.read(1024).decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"{host} cannot be reached: {error}")


def main(host: str, model: str, task: str) -> None:
    messages: list[dict[str, Any]] = [{"role": "user", "content": task}]
    for _ in range(MAX_TURNS):
        reply = ask(host, model, messages)
        if reply["stop_reason"] == "end_turn":
            return
        if reply["stop_reason"] != "tool_use":
            sys.exit(f"the model stopped early: {reply['stop_reason']}")
        results = [use_tool(block) for block in reply["content"] if block["type"] == "tool_use"]
        messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
    sys.exit(f"the model had no answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    main(*sys.argv[1:])
