"""The blocking client under gevent, which must patch a process of its own."""

import socket
import subprocess
import sys
import threading

import pytest

from tests.support.formats import CHAT

SCRIPT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from llmclient import OpenAIChat, ProviderTimeoutError, SyncLlmClient

healthy, deaf = (OpenAIChat("m", base_url=url) for url in sys.argv[1:])

def upload():
    try:
        client.generate("x" * 30_000_000, providers=deaf, timeout=1)
    except ProviderTimeoutError:
        return "timeout"

with SyncLlmClient(healthy, retries=0) as client:
    streams = [gevent.spawn(lambda: "".join(client.generate_stream("Hi").iter_text())) for _ in range(3)]
    print(*[job.get() for job in [gevent.spawn(upload), *streams]], client.generate("x" * 5_000_000).content)
"""


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_streams_uploads_and_timeouts(serve, secure, tls, trusted):
    server, held = serve(CHAT.answer("Ye", "s."), tls=tls if secure else None), []

    def accept_and_never_read():
        connection = listener.accept()[0]
        held.append(tls.wrap_socket(connection, server_side=True) if secure else connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_and_never_read, daemon=True).start()
        deaf = f"{'https' if secure else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-c", SCRIPT, server.url, deaf]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    held.pop().close()
    assert result.stdout.split() == ["timeout", *["Yes."] * 4], result.stderr
