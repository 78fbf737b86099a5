"""One virtual environment for each client, rebuilt when its requirements change."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .clients import CHECKOUT, Client

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache" / "benchmarks"


class InstallError(Exception):
    pass


def python_of(client: Client) -> str:
    return _python(client.name)


def variables_of(client: Client) -> dict[str, str]:
    """Built from nothing, so that the user's keys, proxies and settings reach no client."""
    basics = {"PATH": os.defpath, "HOME": str(CACHE / client.name), "PYTHONUTF8": "1"}
    # Otherwise botocore, finding no credentials, asks the cloud's metadata address for some.
    return {**basics, "AWS_EC2_METADATA_DISABLED": "true", **client.variables}


def install(client: Client) -> None:
    provide(client.name, *client.requirements)


def provide(name: str, *requirements: str) -> str:
    """The Python of an environment that has these requirements."""
    folder, python = CACHE / name, _python(name)
    stamp = folder / "installed.txt"
    wanted = "\n".join([sys.version, *requirements])
    if requirements == CHECKOUT:
        # An editable install follows the code of one checkout, but not the list of dependencies.
        wanted += str(ROOT) + (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    if stamp.exists() and stamp.read_text(encoding="utf-8") == wanted:
        return python

    print(f"installing {name}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    if uv := shutil.which("uv"):
        _run(uv, "venv", "--no-project", "--python", sys.executable, str(folder))
        _run(uv, "pip", "install", "--python", python, *requirements)
    else:
        _run(sys.executable, "-m", "venv", str(folder))
        _run(python, "-m", "pip", "install", *requirements)
    stamp.write_text(wanted, encoding="utf-8")
    return python


def provide_node(name: str, *packages: str) -> str:
    """A folder whose `node_modules` has these packages. Their install scripts are not run."""
    folder, wanted = CACHE / name, "\n".join(packages)
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != wanted:
        print(f"installing {name}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        _run(
            "npm",
            "install",
            "--prefix",
            str(folder),
            "--ignore-scripts",
            "--no-audit",
            "--no-fund",
            *packages,
        )
        stamp.write_text(wanted, encoding="utf-8")
    return str(folder)


@contextlib.contextmanager
def certificate() -> Iterator[tuple[str, dict[str, str]]]:
    """A file with a new key and certificate for 127.0.0.1, and the variables that make clients trust it."""
    with tempfile.TemporaryDirectory() as name:
        _run(provide("trustme", "trustme>=1.2"), "-m", "trustme", "--dir", name, "--identities", "127.0.0.1")
        both, authority = Path(name, "both.pem"), str(Path(name, "client.pem"))
        both.write_bytes(Path(name, "server.key").read_bytes() + Path(name, "server.pem").read_bytes())
        # botocore has a variable of its own.
        yield str(both), {"SSL_CERT_FILE": authority, "AWS_CA_BUNDLE": authority}


def allow_many_sockets() -> None:
    """A server holds every client's idle connections, which is more than the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(8192, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def installed_packages(client: Client) -> list[str]:
    return sorted(path.stem for path in (CACHE / client.name).glob("lib/*/site-packages/*.dist-info"))


def _python(name: str) -> str:
    return str(CACHE / name / "bin" / "python")


def _run(*command: str) -> None:
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode:
        raise InstallError(result.stderr.strip()[-400:])
