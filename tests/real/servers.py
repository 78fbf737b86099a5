"""Installing, starting and ending Ollama, llama.cpp and nginx. What is downloaded stays in `.cache/`."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from llmclient import Anthropic, Ollama, OpenAIChat, OpenAIResponses

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
TEMPLATES = Path(__file__).with_name("templates")
PACKAGES = {
    "ollama": "ollama=0.24.0=cpu*",
    "llama.cpp": "llama.cpp=9222=cpu*",
    "valkey": "valkey-server=9.1.0",
    "nginx": "nginx=1.31.1",
}
FORMATS = {
    "ollama": (Ollama, OpenAIChat, OpenAIResponses, Anthropic),
    "llama": (OpenAIChat, OpenAIResponses, Anthropic),
}


def run(*command, **options):
    """The output of a command that must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}"
    return result.stdout


def program(package, name):
    path = CACHE / package / "bin" / name
    if not path.exists():
        run("micromamba", "create", "-y", "-p", CACHE / package, "-c", "conda-forge", PACKAGES[package])
    return path


@functools.cache
def model_folder():
    """Real files, since Ollama does not follow the links of Hugging Face's cache."""
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], local_dir=CACHE / "smollm2")


class RealServer:
    """A server on a free loopback port, in a process group of its own."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self, command, health, environment=None):
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                deadline = time.monotonic() + 120
                while self.process.poll() is None and time.monotonic() < deadline:
                    with contextlib.suppress(httpx.TransportError):
                        if httpx.get(self.url + health, trust_env=False).is_success:
                            return
                    time.sleep(0.1)
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:]}")
            except BaseException:
                self.kill()
                raise

    def kill(self):
        """The whole group, since Ollama's runners outlive it."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def provider(self, adapter, model="smol", **options):
        suffix = "/v1" if adapter in (OpenAIChat, OpenAIResponses) else ""
        # A sampled answer from so small a model is often nonsense.
        usual = {"name": self.name, "defaults": {"temperature": 0, "max_tokens": 60}}
        return adapter(model, base_url=self.url + suffix, **usual | options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


class OllamaServer(RealServer):
    name = "ollama"

    def __init__(self):
        super().__init__()
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")},
            "HOME": str(CACHE),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(CACHE / "ollama-models"),
            "OLLAMA_NO_CLOUD": "1",
        }
        self.start([program("ollama", "ollama"), "serve"], "/api/version", self._environment)

    def command(self, *arguments):
        return run(program("ollama", "ollama"), *arguments, env=self._environment)

    def import_models(self):
        """Make `smol`, `smol-small` with a short window, and `smol-tools`. Every Ollama here shares them."""
        # One thread, since threads that spin for each other crawl on a busy machine.
        (CACHE / "Modelfile").write_text(f'FROM "{model_folder()}"\nPARAMETER num_thread 1\n')
        self.command("create", "smol", "-f", CACHE / "Modelfile")
        (CACHE / "Modelfile.small").write_text("FROM smol\nPARAMETER num_ctx 256\n")
        self.command("create", "smol-small", "-f", CACHE / "Modelfile.small")
        self.command("create", "smol-tools", "-f", TEMPLATES / "Modelfile.tools")

    def quantized_model(self):
        """Ollama's conversion as Q8_0, which llama.cpp runs several times faster."""
        path = CACHE / "smol-q8.gguf"
        if not path.exists():
            lines = self.command("show", "smol", "--modelfile").splitlines()
            source = next(line.removeprefix("FROM ") for line in lines if line.startswith("FROM "))
            run(program("llama.cpp", "llama-quantize"), source, path.with_suffix(".part"), "Q8_0")
            path.with_suffix(".part").rename(path)
        return path

    def kill_runners(self):
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        runners = [int(child) for thread in threads for child in thread.read_text().split()]
        assert runners
        for runner in runners:
            os.kill(runner, signal.SIGKILL)


class LlamaServer(RealServer):
    name = "llama"

    def __init__(self, model, *arguments):
        super().__init__()
        options = f"--alias smol --host 127.0.0.1 --port {self.port} -c 2048 -np 1 -t 1".split()
        self.start([program("llama.cpp", "llama-server"), "-m", model, *options, *arguments], "/health")


class Nginx(RealServer):
    """`site` is the inside of a `server` block, and `upstream` the URL that it knows as `chat`.

    With a trustme `authority`, `secure_url` serves the same site over TLS, with HTTP/2.
    """

    def __init__(self, site, upstream, authority=None):
        super().__init__()
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        self._log = folder / "access.log"
        if authority:
            port = RealServer().port
            self.secure_url = f"https://127.0.0.1:{port}"
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
            site += f"listen 127.0.0.1:{port} ssl; http2 on;"
            site += "ssl_certificate tls.pem; ssl_certificate_key tls.pem;"
        kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
        user = "user root;" if os.geteuid() == 0 else ""  # Its default is a group that Debian lacks.
        (folder / "nginx.conf").write_text(f"""
            {user} daemon off; master_process off; pid nginx.pid;
            events {{}}
            http {{
                {"".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)}
                log_format brief "$server_protocol $connection";
                access_log {self._log} brief;
                upstream chat {{ server {httpx.URL(upstream).netloc.decode()}; }}
                server {{
                    listen 127.0.0.1:{self.port};
                    location = /ready {{ access_log off; return 204; }}
                    {site}
                }}
            }}
        """)
        self.start([program("nginx", "nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"], "/ready")

    def served(self):
        """The protocol and the connection's number, for each request that has ended."""
        return [tuple(line.split()) for line in self._log.read_text().splitlines()]

    def __exit__(self, *exception):
        self.kill()
        self._folder.cleanup()
