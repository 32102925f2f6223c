"""A worker that needs only the standard library: python3 worker.py QUEUE"""

import json
import os
import sys
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

SERVER = os.environ.get("MILLPOND_URL", "http://localhost:1337")
HEADERS = {"Content-Type": "application/json"}
if token := os.environ.get("MILLPOND_TOKEN"):
    HEADERS["Authorization"] = f"Bearer {token}"


def handle(job: dict[str, Any]) -> None:
    """Your work goes here. It has to end within the lease, and be safe to repeat."""
    print("writing to", json.loads(job["body"])["to"], flush=True)


def call(queue: str, action: str, **request: object) -> Any:
    url = f"{SERVER}/api/queues/{quote(queue, safe='')}/{action}"
    while True:
        try:
            with urlopen(Request(url, json.dumps(request).encode(), HEADERS), timeout=60) as reply:
                return json.load(reply)
        except HTTPError as error:
            if error.code < 500 and error.code not in (408, 429):
                sys.exit(error.read().decode())
            print("trying again:", error, file=sys.stderr)
        except (OSError, HTTPException) as error:
            print("trying again:", error, file=sys.stderr)
        time.sleep(1)


def main(queue: str) -> None:
    while True:
        for job in call(queue, "receive", wait="30s", lease="5m")["messages"]:
            # With `late`, an ack or nack still counts if an outage delays it past the lease.
            try:
                handle(job)
            except Exception as error:  # noqa: BLE001 - any failure fails only this job
                call(queue, "nack", receipts=[job["receipt"]], error=repr(error), late=True)
            else:
                call(queue, "ack", receipts=[job["receipt"]], late=True)


if __name__ == "__main__":
    main(sys.argv[1])
