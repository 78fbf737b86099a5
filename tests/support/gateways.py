"""`llmclient serve` as a process on a free loopback port."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

from tests.support.callers import KEY

ROOT = Path(__file__).parents[2]


def provider_table(spec, url, name=None):
    named = f'name = "{name}"\n' if name else ""
    return f'[[providers]]\nmodel = "{spec}"\n{named}base_url = "{url}"\napi_key_env = "TEST_PROVIDER_KEY"\n'


class Gateway:
    def __init__(self, folder, *arguments, **variables):
        self._out, self._err = folder / "calls.log", folder / "errors.log"
        own = {"PYTHONPATH": f"{ROOT}:{folder}", "XDG_STATE_HOME": str(folder), "TMPDIR": str(folder)}
        own |= {"LLMCLIENT_SERVE_KEY": KEY, "TEST_PROVIDER_KEY": "test-key-0001"}
        command = [sys.executable, "-m", "llmclient.cli", "serve", "--port", "0", *map(str, arguments)]
        with self._out.open("ab") as out, self._err.open("ab") as err:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, **own, **variables},
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            deadline = time.monotonic() + 60
            while not (found := re.search(r"serving (\S+)\n", self.errors)):
                assert self.process.poll() is None and time.monotonic() < deadline, self.errors
                time.sleep(0.02)
            self.url = found[1]
            self.get("/healthz").raise_for_status()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def get(self, path):
        return httpx.get(
            self.url + path, headers={"x-api-key": KEY}, trust_env=False, verify=False, timeout=60
        )

    @property
    def errors(self):
        return self._err.read_text()

    @property
    def calls(self):
        return [json.loads(line) for line in self._out.read_text().splitlines()]
