"""Reading what `to_sse` wrote, and serving the chat service."""

import contextlib
import json
import socket
import threading

import uvicorn


def events_in(body):
    """Each event's data. `splitlines` breaks at more characters than any browser does."""
    assert body.endswith(b"\n\n")
    events = []
    for block in body.decode().split("\n\n")[:-1]:
        if not block.startswith(":"):
            name, data = block.splitlines()
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


async def read(chunks):
    return events_in(b"".join([chunk async for chunk in chunks]))


def text_in(events):
    return "".join(event["text"] for event in events if event["type"] == "text")


@contextlib.contextmanager
def served(app):
    """Runs an ASGI app under uvicorn on a free port, and gives its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)
