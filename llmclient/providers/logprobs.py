"""Reading the log probabilities of an answer's tokens, as OpenAI and Ollama or as Gemini write them."""

from typing import Any

import msgspec

from llmclient.core.response import TokenLogprob

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold.


class _Token(msgspec.Struct):
    token: str = ""
    logprob: Any = None  # A number that may have kept its digits. llama.cpp writes null for minus infinity.
    bytes: list[int] | None = None
    top_logprobs: "list[_Token] | None" = None


def read_logprobs(tokens: Any) -> list[TokenLogprob]:
    return [_read(token) for token in msgspec.convert(tokens, list[_Token])]


def _read(token: _Token) -> TokenLogprob:
    logprob = (
        _IMPOSSIBLE if token.logprob is None else min(0.0, float(token.logprob))
    )  # OpenAI rounds up past 0.
    # A token can be a part of a character, and then only its bytes say which.
    data = None if token.bytes is None else tuple(token.bytes)
    return TokenLogprob(token.token, logprob, tuple(map(_read, token.top_logprobs or ())), data)


class _Candidate(msgspec.Struct, rename="camel"):
    """Google leaves out a field that is zero or empty."""

    token: str = ""
    log_probability: Any = 0.0


class _Step(msgspec.Struct):
    candidates: list[_Candidate] = []


class _Result(msgspec.Struct, rename="camel"):
    chosen_candidates: list[_Candidate] = []
    top_candidates: list[_Step] = []


def read_gemini_logprobs(result: Any) -> list[TokenLogprob]:
    read = msgspec.convert(result, _Result)
    steps = iter(read.top_candidates)
    return [
        TokenLogprob(
            chosen.token,
            float(chosen.log_probability),
            tuple(
                TokenLogprob(other.token, float(other.log_probability))
                for other in next(steps, _Step()).candidates
            ),
        )
        for chosen in read.chosen_candidates
    ]


def covering(tokens: list[TokenLogprob], text: str) -> list[TokenLogprob]:
    """The first tokens, as many as it takes to spell a text that the client has cut short."""
    left = len(text.encode(errors="replace"))
    for count, token in enumerate(tokens):
        if left <= 0:
            return tokens[:count]
        left -= len(token.bytes or token.token.encode(errors="replace"))
    return tokens
