"""A scripted HTTP server on a real loopback socket.

It runs in threads, so it serves asyncio, trio and several loops alike.
"""

import contextlib
import json
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Received:
    method: str
    path: str
    headers: dict  # Lower-case names.
    body: bytes
    connection: int  # Counts from 1.
    at: float = field(default_factory=time.monotonic)

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    """`body` is bytes, or steps: bytes to send as one chunk, seconds to pause, or an Event to wait for.

    `end` is "clean", "close" (no last chunk), "reset" or "hang". With `status=None` no headers are sent.
    """

    body: bytes | Iterable = b""
    status: int | None = 200
    headers: dict = field(default_factory=dict)
    end: str = "clean"
    delay: float | threading.Event = 0  # Before the headers.


def json_reply(value, status=200, headers=None, **more):
    headers = {"content-type": "application/json", **(headers or {})}
    return Reply(json.dumps(value).encode(), status, headers, **more)


class Server:
    """Answers with its script in order, then repeats the last entry.

    An entry is a `Reply`, or a function from `Received` to one.
    """

    def __init__(self, *script, tls=None):
        self.requests = []
        self.connections = 0
        self._script = deque(script)
        self._tls = tls
        self._open = set()
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def script(self, *script):
        self._script = deque(script)

    @property
    def open_connections(self):
        return len(self._open)

    def drop_connections(self):
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        # Otherwise a late `accept` could run on this descriptor after the next server has been given it.
        self._accepting.join(1)
        self._listener.close()
        self.drop_connections()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections += 1
                threading.Thread(target=self._serve, args=(connection, self.connections), daemon=True).start()

    def _serve(self, connection, number):
        try:
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            self._open.add(connection)
            with connection.makefile("rb") as reader:
                while (request := _read_request(reader, number)) and _send(connection, self._next(request)):
                    pass
        except OSError:
            pass
        finally:
            self._open.discard(connection)
            connection.close()

    def _next(self, request):
        with self._lock:
            self.requests.append(request)
            entry = self._script.popleft() if len(self._script) > 1 else self._script[0]
        return entry(request) if callable(entry) else entry


def _read_request(reader, number):
    line = reader.readline().decode("latin-1").split()
    if len(line) != 3:
        return None
    headers = {}
    while header := reader.readline().decode("latin-1").strip():
        name, _, value = header.partition(":")
        headers[name.lower()] = value.strip()
    size = int(headers.get("content-length", 0))
    body = reader.read(size)
    return Received(line[0], line[1], headers, body, number) if len(body) == size else None


def _pause(connection, step):
    """Wait, but no longer than the client stays."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    if isinstance(step, threading.Event):
        while not step.wait(0.005):
            if poll.poll(0):
                raise ConnectionError
    elif step and poll.poll(step * 1000):
        raise ConnectionError


def _send(connection, reply):
    """Say whether the connection stays open."""
    _pause(connection, reply.delay)
    if reply.status is not None:
        sized = isinstance(reply.body, bytes) and reply.end == "clean"
        framing = {"content-length": len(reply.body)} if sized else {"transfer-encoding": "chunked"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in {**framing, **reply.headers}.items())
        connection.sendall(
            f"HTTP/1.1 {reply.status} X\r\n{lines}\r\n".encode() + (reply.body if sized else b"")
        )
        if sized:
            return True
        for step in [reply.body] if isinstance(reply.body, bytes) else reply.body:
            if not isinstance(step, bytes):
                _pause(connection, step)
            elif step:
                connection.sendall(b"%x\r\n%s\r\n" % (len(step), step))
        if reply.end == "clean":
            connection.sendall(b"0\r\n\r\n")
            return True
    if reply.end == "hang":
        _pause(connection, 600)
    elif reply.end == "reset":
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return False
