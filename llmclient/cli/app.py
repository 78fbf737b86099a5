"""The commands, and how a failure becomes one line and a status."""

import contextlib
import io
import logging
import os
import stat
import sys
from typing import Annotated, Any

import typer

from llmclient import LlmError, __version__
from llmclient.cli import terminal
from llmclient.cli.asking import ask, chat, conversations
from llmclient.cli.batch import batch
from llmclient.cli.commands import check, embed, models, preview
from llmclient.cli.configuration import first_steps, is_configured
from llmclient.cli.serving import keys, serve
from llmclient.core.settings import nearest

# click's `UsageError`. Later versions of typer keep their own copy of click, under a private name.
_UsageError: Any = typer.BadParameter.__base__

# What people try because other tools have it.
_GUESSED_COMMANDS = frozenset(
    "add completion config configure help history info init install list login logout logs ls path plugins "
    "providers revoke run set setup show start status stop update upgrade usage version".split()
)
# These are spelt much like a command, but far more often start a question.
_OPENING_WORDS = frozenset("what what's whats that each".split())

app = typer.Typer(context_settings={"help_option_names": ["-h", "--help"]})
for command in (ask, chat, conversations, embed, check, preview, models, batch, serve):
    app.command()(command)
app.add_typer(keys, name="keys")


def _version(asked: bool) -> None:
    if asked:
        terminal.write(f"llmclient {__version__}\n")
        raise typer.Exit


@app.callback()
def _llmclient(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Call a chain of language models. With no command it asks, as in: llmclient -m ollama:qwen3:4b "Hi"

    `llmclient ask --help` has the options.
    """


def _with_command(group: Any, arguments: list[str]) -> list[str]:
    """Put `ask` before a bare prompt. Raises a usage error if its first word may be meant as a command."""
    own_options = {"-h", "--help", *[name for option in group.params for name in option.opts]}
    if arguments[0] in group.commands or arguments[0].partition("=")[0] in own_options:
        return arguments
    words = arguments
    if arguments[0].startswith("-"):
        parsed = group.commands["ask"].make_context("ask", list(arguments), resilient_parsing=True)
        words = parsed.params.get("prompt") or [""]
    word = words[0].lower()
    if words[0] in group.commands:
        problem = f"Options go after the command, as in `llmclient {word} -m MODEL`."
    elif word in _GUESSED_COMMANDS and (
        len(words) == 1 or words[1] in group.commands or words[1] in _GUESSED_COMMANDS
    ):
        problem = f"No such command {words[0]!r}."
    elif word not in _OPENING_WORDS and " " not in word and (near := nearest(word, group.commands, 0.65)):
        problem = f"No such command {words[0]!r}. Did you mean {near!r}?"
    else:
        return ["ask", *arguments]
    raise _UsageError(f"{problem} To send it as a prompt, use `llmclient ask`")


def _has_piped_input() -> bool:
    """A terminal, `/dev/null` and an empty file are no input."""
    if sys.stdin is None:
        return False
    found = os.fstat(sys.stdin.fileno())
    return stat.S_ISFIFO(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size > 0)


class _RedisWarnings(logging.Handler):
    """Prints the log's warnings about Redis. The commands report other trouble from a call's attempts."""

    def emit(self, record: logging.LogRecord) -> None:
        if "Redis" in str(record.msg):
            terminal.notice(f"llmclient: {record.getMessage()}", "yellow")


def run(arguments: list[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    log = logging.getLogger("llmclient")
    log.addHandler(warnings := _RedisWarnings(logging.WARNING))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        # typer itself ends quietly on Ctrl-C and on a closed pipe.
        group = typer.main.get_command(app)
        if not arguments and _has_piped_input():
            arguments = ["ask"]
        status = group.main(_with_command(group, arguments or ["--help"]), "llmclient", standalone_mode=False)
        if not arguments and not is_configured(os.environ.get("LLMCLIENT_CONFIG")):
            terminal.notice(f"llmclient: {first_steps()}", "yellow")
        return status or 0
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "llmclient"
        terminal.error_line(f"{error.format_message().rstrip('.')} (see `{command} --help`)")
        return 2
    except LlmError as error:
        terminal.error_line(error)
    except OSError as error:
        terminal.error_line(
            f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        )
        try:
            sys.stdout.flush()
        except OSError:
            # Standard output is what failed. Closing it stops Python from flushing it again at exit.
            with contextlib.suppress(OSError):
                sys.stdout.close()
    finally:
        log.removeHandler(warnings)
    return 1
