"""Reads a topic in order, as the only reader of its group: python3 reader.py TOPIC GROUP

A new group starts at the oldest message. After any failure, run it again.
"""

import json
import os
import sys
from typing import Any
from urllib.parse import quote
from urllib.request import Request, urlopen

SERVER = os.environ.get("MILLPOND_URL", "http://localhost:1337")
HEADERS = {"Content-Type": "application/json"}
if token := os.environ.get("MILLPOND_TOKEN"):
    HEADERS["Authorization"] = f"Bearer {token}"


def handle(message: dict[str, Any]) -> None:
    """Your work goes here. It has to be safe to repeat."""
    print(message["offset"], message.get("body", message.get("body_base64")), flush=True)


def main(topic: str, group: str) -> None:
    url = f"{SERVER}/api/topics/{quote(topic, safe='')}/groups/{quote(group, safe='')}"

    def call(action: str, **request: object) -> Any:
        body = json.dumps(request).encode()
        with urlopen(Request(f"{url}/{action}", body, HEADERS), timeout=60) as reply:
            return json.load(reply)

    def poll(**request: object) -> Any:
        batch = call("poll", **request)
        if batch["skipped"]:
            print(f"retention took {batch['skipped']} unread messages", file=sys.stderr)
        return batch["messages"]

    # A poll creates the group if it is new.
    poll(max=1)
    # Messages that an earlier run polled may still be leased, and later ones would overtake them.
    # A seek to the group's cursor ends those leases. Seeking needs the admin role.
    with urlopen(Request(url, headers=HEADERS), timeout=60) as reply:
        call("seek", to=json.load(reply)["cursor"])

    while True:
        for message in poll(max=100, wait="30s", lease="5m"):
            handle(message)
            if call("ack", receipts=[message["receipt"]])["results"] != ["ok"]:
                sys.exit("the lease is over; poll fewer at a time, or lease them for longer")


if __name__ == "__main__":
    main(*sys.argv[1:])
