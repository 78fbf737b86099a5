"""One module for each client, with a `Driver(wire, origin, engine)` class.

A driver has an async method for each kind of call that its client can make; a missing one shows as n/a.

    chat(prompt)              the answer's text
    stream(prompt, take)      nothing, having called `take` with each piece of the answer's text
                              (a third argument is a toolbox to offer the model)
    tools(prompt, toolbox)    the name and parsed arguments of the tool that the model called
    typed(prompt, output)     an instance of the pydantic model `output`
    partial(prompt, output)   the same, streamed, and the number of partial values on the way
    image(prompt, png)        the answer's text, having sent the image with the prompt's one turn
    search(prompt)            the streamed answer's text and the URL of each citation, with web search on
    loop(prompt, tool, steps) the answer's text, having run the function `tool` for the steps before it
    embed(prompt)             a list of floats for the content of each turn

`blocking_chat` and `blocking_stream` are plain methods, on the client's blocking interface. A module with
another class for some format lists it in `BY_FORMAT`. `allow(connections)` raises a cap of under 1,000.
A client with no async interface has plain methods throughout, and each call at once gets a thread.

A cold start imports the driver, so it must import nothing that a plain call does not need.
"""

import importlib
import socket
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Prompt = list[dict[str, Any]]
Take = Callable[[str], object]

API_KEY = "sk-benchmark-not-a-real-key"
MAX_TOKENS = 16000
# Models in the peers' own tables: an unknown one sends some of them down a slower path.
MODELS = {
    "openai": "gpt-4.1-mini",
    "anthropic": "claude-sonnet-4-6",
    "bedrock": "us.anthropic.claude-sonnet-4-6",
    "responses": "gpt-4.1-mini",
    "gemini": "gemini-2.5-flash",
    "ollama": "qwen3:4b",
}
EMBEDDING_MODEL = "text-embedding-3-small"
REGION = "us-east-1"
# botocore sends a Bedrock key only over TLS, so the clients that are built on it sign with these.
AWS_KEYS = {"aws_access_key_id": "not-a-real-id", "aws_secret_access_key": API_KEY}

_getaddrinfo = socket.getaddrinfo


def _loopback_only(host: Any, *args: Any, **kwargs: Any) -> Any:
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise socket.gaierror(f"the benchmark does not let clients reach {host!r}")
    return _getaddrinfo(host, *args, **kwargs)


def stay_local() -> None:
    """Some peers fetch tables or check for updates. Their switches are set; this catches a new one.

    It sees only Python's sockets, so read what a native peer contacts before changing its version.
    """
    socket.getaddrinfo = _loopback_only


def load(module: str, wire: str, origin: str, engine: str) -> Any:
    stay_local()
    found = importlib.import_module(f"{__name__}.{module}")
    return getattr(found, "BY_FORMAT", {}).get(wire, found.Driver)(wire, origin, engine)


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Made at first use, so that a cold start does not pay for it, and only once however many threads ask."""
    lock, made = threading.Lock(), cache(make)

    def get() -> T:
        with lock:
            return made()

    return get
