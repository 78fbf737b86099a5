"""Runs a shell script whose `llmclient` commands are fenced in: `python -m tests.cli.forking PORT SCRIPT`.

Each command is a fork of this process, because importing takes far longer than the command does.
"""

import gc
import json
import os
import socket
import socketserver
import subprocess
import sys
from pathlib import Path

import aiohttp  # noqa: F401
import genai_prices.data  # noqa: F401

import llmclient.cli.app
from tests.support.page_runner import fence, point_at

# What the shell runs. It hands over its streams, arguments and variables, and waits for the status.
STAND_IN = f"""#!{sys.executable} -IS
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as line:
    line.connect("commands.sock")
    socket.send_fds(line, [b"."], [0, 1, 2])
    line.sendall(json.dumps([sys.argv, dict(os.environ)]).encode() + b"\\n")
    sys.exit(line.recv(1)[0])
"""


class Command(socketserver.StreamRequestHandler):
    def handle(self):
        for number, stream in enumerate(socket.recv_fds(self.request, 1, 3)[1]):
            os.dup2(stream, number)
        sys.argv, variables = json.loads(self.rfile.readline())
        os.environ.clear()
        os.environ.update(variables)
        fence(self.server.port)
        point_at(f"http://127.0.0.1:{self.server.port}")
        try:
            llmclient.cli.main()
        except SystemExit as ending:
            sys.stdout.flush()
            self.wfile.write(bytes([ending.code]))


class Commands(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    timeout = 0.02


def run(port, script):
    Path("llmclient").write_text(STAND_IN)
    Path("llmclient").chmod(0o755)
    os.environ["PATH"] = f"{os.getcwd()}:{os.environ['PATH']}"
    gc.freeze()
    with Commands("commands.sock", Command) as commands, subprocess.Popen(["bash", "-c", script]) as shell:
        commands.port = port
        while shell.poll() is None:
            commands.handle_request()
    return shell.returncode


if __name__ == "__main__":
    sys.exit(run(int(sys.argv[1]), sys.argv[2]))
