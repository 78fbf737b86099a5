"""Importing the package, and making a client, do almost nothing."""

import subprocess
import sys
from pathlib import Path

import llmclient

PROGRAM = """
import socket, ssl, sys, threading, time

def refuse(*arguments, **keywords):
    raise AssertionError("work at import time")

socket.socket.__init__ = socket.getaddrinfo = ssl.SSLContext.__new__ = threading.Thread.start = refuse
began = time.process_time()
import llmclient
client = llmclient.LlmClient(["anthropic:m", "openai:m", "gemini:m", "ollama:m"])
client.preview("Hi")
assert time.process_time() - began < 3
print(*{name.partition(".")[0] for name in sys.modules})
"""
HEAVY = (
    "aiohttp httpx httpcore anyio trio pydantic tenacity certifi openai anthropic mistralrs huggingface_hub"
)


def test_import_loads_nothing_heavy_and_opens_nothing():
    root = Path(llmclient.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    assert not set(HEAVY.split()) & set(done.stdout.split())


def test_every_exported_name_exists():
    assert [name for name in llmclient.__all__ if not hasattr(llmclient, name)] == []


def test_a_star_import_needs_no_extra():
    missing = "starlette uvicorn prometheus_client redis typer yaml mcp opentelemetry".split()
    program = f"""
import sys
sys.modules.update(dict.fromkeys({missing}))
from llmclient import *
try:
    from llmclient import gateway_app
except ConfigurationError as error:
    print(GatewayTransport.__name__, error)
"""
    root = Path(llmclient.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root)
    assert done.stdout.startswith("GatewayTransport The gateway needs the `serve` extra"), done.stderr
