"""The scenarios' job as a program, for `millpond work`."""

import json
import os
import socket
import sys


def connect(port, name):
    harness = socket.create_connection(("127.0.0.1", port))
    harness.sendall(f"{name}\n".encode())
    return harness


def obey(order):
    if order == b"c":
        os.abort()
    if order != b"s":
        raise RuntimeError("told to fail")


if __name__ == "__main__":
    obey(connect(**json.load(sys.stdin)).recv(1))
