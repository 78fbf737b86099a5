"""The options that commands share, and the client that they describe."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from llmclient import ConfigurationError, LlmClient


class Effort(StrEnum):
    off = "off"
    low = "low"
    medium = "medium"
    high = "high"


Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--provider", "-p", metavar="VENDOR:MODEL", help="Repeat it, or use commas, to add fallbacks."
    ),
]
Config = Annotated[
    str | None, typer.Option("--config", "-c", metavar="FILE", envvar="LLMCLIENT_CONFIG", help="A TOML file.")
]
Words = Annotated[list[str] | None, typer.Argument(metavar="PROMPT", help="- reads a terminal's input too.")]
Attachments = Annotated[
    list[str] | None,
    typer.Option("--attach", "-a", metavar="FILE|URL", help="An image, a PDF, audio or text. Repeatable."),
]
System = Annotated[str | None, typer.Option("--system", "-s", metavar="TEXT", help="The system prompt.")]
MaxTokens = Annotated[int | None, typer.Option(metavar="N", help="The most tokens in an answer.")]
Temperature = Annotated[float | None, typer.Option(metavar="N", help="From 0 to 2.")]
Reasoning = Annotated[Effort | None, typer.Option(metavar="LEVEL", help="off, low, medium or high.")]
Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="For each attempt.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def read_setup(providers: list[str] | None, config: str | None) -> dict[str, Any]:
    """The client's keywords: from the file or else the environment, with `--provider` over either."""
    from llmclient.config import read_chain, read_environment, read_file

    overrides = {"providers": read_chain(",".join(providers))} if providers else {}
    if config:
        return read_file(config, **overrides)
    try:
        return read_environment(**overrides)
    except ConfigurationError as error:
        if "no provider is named" not in str(error):
            raise
    raise ConfigurationError(
        "no provider is named: use --provider (as in -p ollama:qwen3:4b), --config or LLMCLIENT_PROVIDERS"
    )


def make_client(providers: list[str] | None, config: str | None) -> LlmClient:
    return LlmClient(**read_setup(providers, config))


def call_options(
    system: str | None,
    max_tokens: int | None,
    temperature: float | None,
    reasoning: Effort | None,
    timeout: float | None = None,
) -> dict[str, Any]:
    return {
        "system": system,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "reasoning": reasoning and reasoning.value,
        "timeout": timeout,
    }
