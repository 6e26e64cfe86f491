"""One member of the swarm. It runs in a sandbox, and knows of the others only through the board.

The topic "found" has each path that anyone has seen, "claims" who will fetch it, and "pages" how that
went. Every reader sees the board in the same order, so the first claim of a path wins.
"""

import json
import random
import re
import time
import urllib.error
import urllib.request
import uuid
from typing import Any

BOARD = "http://board.firebreak.internal"
SITE = "http://site.replica.test:8080"
MAX_PAGE_BYTES = 1 << 20
PATIENCE_SECONDS = 90


def board(path: str, text: bytes | None = None) -> Any:
    """Reads or posts, and bears with a board that is away. The key keeps a repeat from posting twice."""
    request = urllib.request.Request(BOARD + path, text, {"Idempotency-Key": str(uuid.uuid4())})
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)
        except OSError as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if refused or time.monotonic() > deadline:
                raise
        time.sleep(1)


def post(topic: str, text: str) -> int:
    """Returns the message's id."""
    return int(board(f"/topics/{topic}", text.encode())["id"])


class Crawl:
    """What the board has said so far."""

    def __init__(self) -> None:
        self.cursor = 0
        self.found: set[str] = set()
        self.first_claims: dict[str, int] = {}
        self.fetched: set[str] = set()

    def catch_up(self, wait: int = 0) -> None:
        more = True
        while more:
            page = board(f"/messages?after={self.cursor}&wait={wait}")
            self.cursor, more, wait = page["cursor"], page["more"], 0
            for message in page["messages"]:
                match message["topic"]:
                    case "found":
                        self.found.add(message["text"])
                    case "claims":
                        self.first_claims.setdefault(message["text"], message["id"])
                    case "pages":
                        self.fetched.add(message["text"].partition(" ")[2])


def visit(path: str, known: set[str]) -> None:
    try:
        with urllib.request.urlopen(SITE + path) as response:
            status, text = response.status, response.read(MAX_PAGE_BYTES).decode(errors="replace")
    except urllib.error.HTTPError as error:
        if error.headers["Firebreak-Verdict"]:  # The proxy's answer says nothing about the site.
            raise
        status, text = error.code, ""
    for link in set(re.findall(r'href="(/[\w/]*)"', text)) - known:
        post("found", link)
    post("pages", f"{status} {path}")  # After its links, or the others could think that all is done.


def main() -> None:
    crawl = Crawl()
    post("ready", "waiting for the first page")
    while not crawl.found or crawl.found - crawl.fetched:
        if free := list(crawl.found - crawl.first_claims.keys()):
            path = random.choice(free)
            claim = post("claims", path)
            crawl.catch_up()
            if crawl.first_claims[path] == claim:
                visit(path, crawl.found)
        else:
            crawl.catch_up(wait=30)


if __name__ == "__main__":
    main()
