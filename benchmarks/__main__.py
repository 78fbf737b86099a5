"""Every figure in docs/speed.md.

    python -m benchmarks                  # all of them, in about an hour
    python -m benchmarks NAME [OPTIONS]   # one; the top of its file gives its method and options

Run it from the top of the checkout, on Linux, with the `dev` extra and nothing else busy. It prints Markdown.
The exit status is 1 if a benchmark fails or finds a wrong answer.
"""

import subprocess
import sys

BENCHMARKS = {
    "compare": "Client CPU beside other clients",
    "hooks": "Hooks and the response cache",
    "gateway": "The gateway beside other gateways",
    "wide": "Every feature on every interface, at two sizes",
    "bulk_memory": "The memory of a live bulk job",
    "batch": "The memory and CPU of a batched job",
    "tenants": "Ten thousand tenants",
    "sqlite_state": "What SqliteState costs",
    "scale": "What RedisState costs",
    "faults": "Faults beside other clients",
    "chaos": "Three providers that keep failing",
    "tail": "Hedging and a dead primary",
}


def run(name: str, *options: str) -> int:
    """Each has a process of its own, so that none inherits another's heap or imports."""
    print(f"\n## {BENCHMARKS[name]}\n", flush=True)
    return subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options], check=False).returncode


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(any([run(name) for name in BENCHMARKS]))
    if sys.argv[1] not in BENCHMARKS:
        sys.exit("\n".join([__doc__, *(f"  {name:14}{about}" for name, about in BENCHMARKS.items())]))
    sys.exit(run(*sys.argv[1:]))
