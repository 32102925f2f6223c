"""Keeps HTTP connections open between requests, for any thread, event loop or forked process."""

import asyncio
import contextlib
import os
import socket
import ssl
import weakref
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import h11

_CONNECT_TIMEOUT = 5
_MOST_IDLE = 32
_READ_SIZE = 1 << 18

_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class NotSent(OSError):
    """No connection could be made, so the server has certainly not seen the request."""


class Pool:
    """The idle connections to one server.

    They are filed by process id, so a forked child never touches its parent's. Taking one is a
    single `list.pop`, so there is no lock that a fork could leave held.
    """

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        self._host, self._port, self._tls = host, port, tls
        self._sockets: dict[int, list[socket.socket]] = {}
        self._loops: dict[tuple[int, asyncio.AbstractEventLoop], _LoopStreams] = {}
        weakref.finalize(self, _close_sockets, self._sockets)

    def close(self) -> None:
        _close_sockets(self._sockets)

    def take_socket(self) -> socket.socket:
        with contextlib.suppress(IndexError):
            while not _is_open(sock := self._idle_sockets().pop()):
                sock.close()
            return sock
        try:
            sock = socket.create_connection((self._host, self._port), _CONNECT_TIMEOUT)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return self._tls.wrap_socket(sock, server_hostname=self._host) if self._tls else sock
        except OSError as error:
            raise NotSent(str(error)) from error

    def keep_socket(self, sock: socket.socket) -> bool:
        """Keeps a connection for the next request, and returns whether there was room for it."""
        idle = self._idle_sockets()
        if has_room := len(idle) < _MOST_IDLE:
            idle.append(sock)
        return has_room

    async def take_stream(self) -> _Stream:
        idle = await self._idle_streams()
        while idle:
            reader, writer = idle.pop()
            if not reader.at_eof() and not writer.is_closing():
                return reader, writer
            writer.transport.abort()
        try:
            connecting = asyncio.open_connection(self._host, self._port, ssl=self._tls)
            return await asyncio.wait_for(connecting, _CONNECT_TIMEOUT)
        except (OSError, asyncio.TimeoutError) as error:
            raise NotSent(str(error) or "timed out") from error

    async def keep_stream(self, stream: _Stream) -> bool:
        """Keeps a connection for the next request, and returns whether there was room for it."""
        idle = await self._idle_streams()
        if has_room := len(idle) < _MOST_IDLE:
            idle.append(stream)
        return has_room

    def _idle_sockets(self) -> list[socket.socket]:
        return self._sockets.setdefault(os.getpid(), [])

    async def _idle_streams(self) -> list[_Stream]:
        key = os.getpid(), asyncio.get_running_loop()
        if key not in self._loops:
            for ended in [other for other in list(self._loops) if other[1].is_closed()]:
                self._loops.pop(ended, None)
            self._loops[key] = _LoopStreams()
            await anext(self._loops[key].closer)
        return self._loops[key].idle


class _LoopStreams:
    """One event loop's idle connections, which are closed when the loop shuts down."""

    def __init__(self) -> None:
        self.idle: list[_Stream] = []
        self.closer = self._close_at_shutdown(self.idle)

    @staticmethod
    async def _close_at_shutdown(idle: list[_Stream]) -> AsyncGenerator[None, None]:
        # A loop has no hook for its end, but it does close the async generators that are suspended.
        try:
            yield
        finally:
            for _, writer in idle:
                writer.transport.abort()
            idle.clear()


def _close_sockets(sockets: dict[int, list[socket.socket]]) -> None:
    for sock in sockets.pop(os.getpid(), []):
        sock.close()


def _is_open(sock: socket.socket) -> bool:
    """Returns whether an idle connection has nothing to read, not even its end."""
    sock.setblocking(False)
    try:
        sock.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False


@dataclass
class Request:
    """A step that makes one request. It gives the reply's status and body, or raises OSError."""

    pool: Pool
    head: h11.Request
    body: bytes
    timeout: float

    def run(self) -> tuple[int, bytes]:
        sock, dialogue = self.pool.take_socket(), _Dialogue()
        try:
            sock.settimeout(self.timeout)
            # A server that refuses a request stops reading it, and its reply says why.
            with contextlib.suppress(ConnectionError):
                sock.sendall(dialogue.write(self))
            while not dialogue.read(sock.recv(_READ_SIZE)):
                pass
        finally:
            if not (dialogue.can_go_on and self.pool.keep_socket(sock)):
                sock.close()
        return dialogue.status, b"".join(dialogue.parts)

    async def run_async(self) -> tuple[int, bytes]:
        (reader, writer), dialogue = await self.pool.take_stream(), _Dialogue()
        silence = TimeoutError("timed out")
        timer = asyncio.get_running_loop().call_later(self.timeout, reader.set_exception, silence)
        try:
            writer.write(dialogue.write(self))
            while not dialogue.read(await reader.read(_READ_SIZE)):
                pass
        finally:
            timer.cancel()
            is_sound = dialogue.can_go_on and not reader.exception()
            if not (is_sound and await self.pool.keep_stream((reader, writer))):
                writer.transport.abort()
        return dialogue.status, b"".join(dialogue.parts)


class _Dialogue:
    """The bytes of one request and its reply."""

    def __init__(self) -> None:
        self._h11 = h11.Connection(h11.CLIENT)
        self.status = 0
        self.parts: list[bytes] = []

    @property
    def can_go_on(self) -> bool:
        return self._h11.their_state is h11.DONE

    def write(self, request: Request) -> bytes:
        return self._h11.send(request.head) + request.body

    def read(self, data: bytes) -> bool:
        """Takes what has arrived, and returns whether the reply is complete."""
        self._h11.receive_data(data)
        try:
            while (event := self._h11.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Response):
                    self.status = event.status_code
                elif isinstance(event, h11.Data):
                    self.parts.append(event.data)
                elif isinstance(event, h11.EndOfMessage):
                    return True
        except h11.RemoteProtocolError as error:
            cause = "the reply is not HTTP" if data else "the connection was closed"
            raise ConnectionError(cause) from error
        return False
