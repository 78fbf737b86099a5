"""Runs one page's examples in this process, fenced in: `python -m tests.support.page_runner PAGE PORT`."""

import ast
import asyncio
import gc
import inspect
import os
import platform
import re
import sys
import textwrap
import types
from pathlib import Path

import trio  # noqa: F401  Its import runs ldconfig, so it must come before the fence.

from llmclient import HttpRequest, local
from llmclient.chain import exchange
from llmclient.providers.vendors import VENDORS

_BLOCK = re.compile(r"^ *```python\b.*\n((?:.*\n)*?) *```", re.MULTILINE)
_STAND_INS = re.compile(r"^https?://(([\w.-]+\.)?example\.com(:\d+)?|in-process)(?=/)")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


def blocks(page):
    """Each block, padded so that a traceback has the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, m.start(1)) + textwrap.dedent(m[1]) for m in _BLOCK.finditer(text)]


def fence(port):
    """End the process before it reaches anything else. A chain would take an exception for an outage."""

    def audit(event, arguments):
        if (
            event in _PROGRAMS
            or (event in _LOOKUPS and arguments[0] not in ("127.0.0.1", b"127.0.0.1"))
            or (event in _SENDS and arguments[1] not in (None, ("127.0.0.1", port)))
        ):
            os.write(2, f"An example left the fence: {event} {arguments[:2]}\n".encode())
            os._exit(1)

    sys.addaudithook(audit)


def point_at(url):
    for vendor in VENDORS.values():
        os.environ[vendor.url_variable] = url + ("/v1" if vendor.format.startswith("openai") else "")
        os.environ.update(dict.fromkeys(vendor.key_variables, "docs-key-0001"))
    local.LocalEngine = lambda *_: None  # So the request goes over HTTP, and no model is needed.
    exchange.HttpRequest = lambda method, address, *rest: HttpRequest(
        method, _STAND_INS.sub(url, address), *rest
    )


def run(page):
    # A real module, so that pydantic, dataclasses and pickle can find what the examples define.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    with asyncio.Runner() as runner:
        for block in blocks(page):
            result = eval(compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
            if inspect.iscoroutine(result):
                runner.run(result)


def main(page, port):
    platform.platform()  # The openai SDK asks for this. The first time runs uname, and the answer is kept.
    fence(port)
    point_at(f"http://127.0.0.1:{port}")
    run(page)


def main_after_fork(page, port, folder, environment, errors):
    """Take on what a new program would have been given, since a fork has its parent's."""
    gc.freeze()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(os.devnull, "wb") as nowhere, open(errors, "wb") as file:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(page, port)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
