"""Compare the CPU that llmclient and its peers spend on the same calls.

    python -m benchmarks.compare [--only short,burst] [--clients llmclient,lm15] [--rounds 5] [--json FILE]
    python -m benchmarks.compare --only short,chat --formats openai --clients llmclient,liter-llm --rounds 1
    python -m benchmarks.compare --only sync                   # the blocking clients
    python -m benchmarks.compare --only main --tls             # the main workloads, over TLS
    python -m benchmarks.compare --formats responses,gemini    # formats that are otherwise left out

Run it from the top of the checkout, on Linux or macOS. It needs only the standard library.

Each client is installed in an environment of its own under `.cache/benchmarks/`, where its log goes
too, and is kept for later runs. It has a worker process for the whole run, which talks plain HTTP/1.1 to a
loopback server in another process. For the chat turn, and for everything with `--tls`, a worker talks TLS and
trusts a certificate made for the run through `SSL_CERT_FILE` (botocore: `AWS_CA_BUNDLE`). A client with no
way to trust it is shown as not measurable. Workers see no keys or proxies, and their Python code can resolve
no host but the loopback one. The drivers of liter-llm and aimux say what their Rust code contacts.

A figure is the worker's process CPU time (user and system, all threads) over one round, divided by
the calls or tokens in it. A round repeats the workload for at least a fifth of a second, then waits
for any work that the client put off. An untimed warm-up before every round reopens the connections
that have expired. The clients take turns round by round, so that a noisy spell falls on all of them,
and the best round is shown. A slow peer that is too far behind to change the ratio gets one round,
unless it is an official SDK. The last table gives the lead over the best peer and over the official SDK.

Every answer is compared with what the server sent, after the clock has stopped. The server confirms
that it saw one request for each call or step, and that the last held the whole prompt.

Each peer has its default settings and uses its cheapest ordinary call; its file in `drivers/` says
which. Prompts start as OpenAI-shaped dicts, and a client that needs its own message type converts
them on the clock. llmclient has its default settings and a chain of two, of which the first answers.
A client that falls behind a paced stream reads several tokens at a time, which flatters it.

The chat turn is like real use: 20 turns of history and a question, 5 tools on offer, and one streamed answer
of 300 tokens, 10 ms apart, over TLS. `chat-plain` is the same without TLS.

aimux has no async interface, so it runs every workload as the `sync` set does, with a thread for each call
at once. It counts as a peer in those rows too.

Peers get their tools as schemas made beforehand, and llmclient gets the functions. Typed output ends
in a validated pydantic object for everyone: where a client only sends the schema, its driver does the
validation. Clients differ in how many partial values they give, so the table shows the count. The
image starts as bytes, and is encoded on the clock.

A tool loop is one call of `Assistant.reply`, or of pydantic-ai's `Agent.run`; the other peers run no
tools. At each step but the last, the model calls a plain function, which both run in a thread. Each step
sends the whole conversation again, so the table also shows the request bodies' size and the CPU for each kB.

The search stream has the provider's own searches with their results, and then an answer with citations. Only
the official SDKs run it beside llmclient. They collect each citation's URL, and work out no spans.

Bedrock's burst comes in its binary event stream. llmclient, litellm and liter-llm have a Bedrock key; the
others sign their one request, since botocore sends such a key only over TLS.
Embeddings go in one request and end as lists of floats; the server gives base64 to a client that asks.
No peer gives an array, so compare that row with theirs for lists.

The `sync` set runs each client's blocking interface against the async targets. Its 50 paced streams have
a thread each. Its warm-up and checks are the same, and llmclient's background thread is on the clock.
Its short call, `sync-short`, is also in the default run.

A cold start is the wall time from spawning Python to the first answer, with bytecode already
compiled, and the peak resident memory at that moment.

To add a workload, add a row to `workloads.py` and, if it is a new kind of call, a method to each
driver that has the feature. To add a wire format, add a file to `formats/` and list it in `clients.py`.
"""

import argparse
import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

from . import report
from .clients import CLIENTS
from .rounds import COLD, measure
from .workloads import MAIN, SYNC, WORKLOADS

SETS = {"main": MAIN, "sync": SYNC}
USUAL_FORMATS = ["openai", "anthropic", "bedrock"]


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [
            name for word in text.split(",") for name in ([word] if word in known else SETS.get(word, [word]))
        ]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
        return [name for name in known if name in names]

    return parse


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    workloads = [*WORKLOADS, COLD]
    for flag, known, default in [
        ("--only", workloads, [name for name in workloads if name not in SYNC or name == "sync-short"]),
        ("--clients", list(CLIENTS), list(CLIENTS)),
        ("--formats", [*USUAL_FORMATS, "responses", "gemini"], USUAL_FORMATS),
    ]:
        parser.add_argument(flag, type=names_from(known), default=default, help=f"any of {','.join(known)}")
    parser.add_argument("--tls", action="store_true", help="talk TLS to the server")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="show the best of N (default 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round's figure here")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    clients = [CLIENTS[name] for name in options.clients]
    cells = asyncio.run(measure(options.only, options.formats, clients, options.rounds, options.tls))
    print(report.as_markdown(cells, options.rounds, options.tls))
    if options.json:
        options.json.write_text(report.as_json(cells, options.rounds, options.tls), encoding="utf-8")


if __name__ == "__main__":
    main()
