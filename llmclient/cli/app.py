"""The commands, and how a failure becomes one line and a status."""

import contextlib
import io
import logging
import sys
from typing import Annotated, Any

import typer

from llmclient import LlmError, __version__
from llmclient.cli import terminal
from llmclient.cli.batch import batch
from llmclient.cli.commands import ask, chat, check, models, preview
from llmclient.cli.serving import keys, serve

# click's `UsageError`. Later versions of typer keep their own copy of click, under a private name.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for command in (ask, chat, check, preview, models, batch, serve):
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
    """Call a chain of language models. Name them with --provider, --config or LLMCLIENT_PROVIDERS."""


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
        main = typer.main.get_command(app).main
        return main(arguments or ["--help"], prog_name="llmclient", standalone_mode=False) or 0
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
