"""Runs a copy of examples/shop outside the checkout: its own tests, and then its page in Chromium.

The Python that runs this has the wheel and the shop's requirements, and nothing else.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile

from tests.servers import ROOT, Postgres, Server, eventually, free_port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


with contextlib.ExitStack() as stack:
    shop = stack.enter_context(tempfile.TemporaryDirectory())
    shutil.copytree(ROOT / "examples/shop", shop, dirs_exist_ok=True)
    database = stack.enter_context(Postgres())
    binary = os.path.abspath(os.environ["BINARY"])
    # The shop's tests create databases, which the role `app` may not.
    os.environ.update(
        DATABASE_URL=database.url.replace("app@", "postgres@"), MILLPOND_BINARY=binary
    )
    subprocess.run([sys.executable, "-m", "pytest", "--quiet"], cwd=shop, check=True)

    server = stack.enter_context(Server("--postgres", database.url))
    os.environ.update(DATABASE_URL=database.url, MILLPOND_URL=server.url)
    port = free_port()
    for command in (
        "millpond work shop.tasks:app",
        f"uvicorn shop.web:api --port {port} --log-level warning",
    ):
        process = stack.enter_context(
            subprocess.Popen([sys.executable, "-m", *command.split()], cwd=shop)
        )
        stack.callback(process.terminate)
    eventually(lambda: is_listening(port))
    subprocess.run(["node", ROOT / "tests/shop/page.js", f"http://127.0.0.1:{port}/"], check=True)
    assert database.sql("select order_id, cents from payments") == "1|2000"
