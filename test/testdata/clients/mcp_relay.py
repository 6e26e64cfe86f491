"""Connects the official MCP client to a server and prints its tools. Then it makes each call that it reads, a line each.

The arguments are the client's mode, and the server as a client's configuration has it.
"""

import json
import os
import sys

import anyio
import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client


def plain(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def say(value):
    print(json.dumps(value), flush=True)


async def main(mode, server):
    if "url" in server:
        http = httpx2.AsyncClient(headers=server["headers"], timeout=600, trust_env=False)
        transport = streamable_http_client(server["url"], http_client=http)
    else:
        transport = stdio_client(StdioServerParameters(**server, env=dict(os.environ)))
    async with Client(transport, mode=mode) as client:
        tools = plain(await client.list_tools())
        say({"version": client.protocol_version, "instructions": client.instructions, **tools})
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            say(plain(await client.call_tool(**json.loads(line))))


anyio.run(main, sys.argv[1], json.loads(sys.argv[2]))
