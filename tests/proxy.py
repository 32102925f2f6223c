"""A TCP proxy in front of a test's server, which loses a request or a reply when it is told to."""

import contextlib
import re
import select
import socket
import threading


class Proxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._trap = None
        self.has_lost = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def lose(self, side, request=b"", reply=b""):
        """Cuts the connection in place of passing on the next "request" or "reply" that matches.

        The patterns are for the request, and for its reply.
        """
        self.has_lost.clear()
        self._trap = side, re.compile(request), re.compile(reply)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        # HTTP/1.1 takes turns, so what the client has written since the last reply is the request.
        request = b""
        with contextlib.suppress(OSError), client, socket.socket() as server:
            server.connect(("127.0.0.1", self._port))
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 20):
                if source is client:
                    request += data
                    if self._springs("request", request, b""):
                        return
                    server.sendall(data)
                elif self._springs("reply", request, data):
                    return
                else:
                    request = b""
                    client.sendall(data)

    def _springs(self, side, request, reply):
        trap = self._trap
        if not (trap and trap[0] == side and trap[1].search(request) and trap[2].search(reply)):
            return False
        self._trap = None
        self.has_lost.set()
        return True
