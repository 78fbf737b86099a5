"""Which error each failure gives, and that errors can cross to another process."""

import copy
import pickle

import pytest

import llmclient
from llmclient import AllProvidersFailedError, LlmClient, LlmError, ProviderError, StreamInterruptedError
from tests.support.calls import ask
from tests.support.formats import CHAT
from tests.support.server import Reply, json_reply


async def error_of(chain, stream=False, prompt="Hi"):
    async with LlmClient(chain, retries=0) as client:
        with pytest.raises(LlmError) as caught:
            await ask(client, prompt, stream)
    return caught.value


@pytest.mark.parametrize(
    ("status", "message", "kind", "retryable"),
    [
        (400, "That field is wrong.", "BadRequestError", False),
        (400, "The prompt is too long.", "ContextLengthError", False),
        (400, "Your credit balance is too low.", "BillingError", False),
        (401, "No.", "AuthenticationError", False),
        (402, "No.", "BillingError", False),
        (403, "No.", "AuthenticationError", False),
        (404, "No.", "ModelNotFoundError", False),
        (429, "Slow down.", "RateLimitError", True),
        (500, "Oops.", "UnavailableError", True),
        (500, "Jinja Exception: roles must alternate", "BadRequestError", False),
        (529, "Busy.", "UnavailableError", True),
    ],
)
async def test_a_chain_of_one_raises_the_providers_own_error(serve, wire, status, message, kind, retryable):
    server = serve(wire.failure(status, message, {"request-id": "r-1", "retry-after": "7"}))
    error = await error_of(wire.provider(server, name="a"))
    assert (type(error).__name__, error.retryable) == (kind, retryable)
    assert (error.provider, error.status, error.request_id, error.retry_after) == ("a", status, "r-1", 7)
    assert str(error) == f"a: {message} (HTTP {status})"
    assert [attempt.error for attempt in error.attempts] == [error]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>Bad gateway</html>",
        b"\xff\xfe",
        b"null",
        b"[]",
        b'{"error": 5}',
        b'"\\ud83d"',
        b"[" * 9999,
    ],
    ids=lambda body: repr(body[:12]),
)
async def test_an_error_body_of_any_shape_is_read(serve, stream, body):
    error = await error_of(CHAT.provider(serve(Reply(body, 502))), stream)
    assert (type(error), error.status) == (llmclient.UnavailableError, 502)
    assert len(str(error).encode()) < 3000


async def test_a_longer_chain_lists_every_failure(serve, stream):
    chain = [CHAT.provider(serve(CHAT.failure(status, "No.")), name=f"p{status}") for status in (401, 503)]
    error = await error_of(chain, stream)
    assert type(error) is AllProvidersFailedError
    assert isinstance(error, ProviderError) and not isinstance(error, BaseExceptionGroup)
    assert [item.status for item in error.errors] == [401, 503]
    assert str(error).splitlines()[1:] == [
        "  AuthenticationError: p401: No. (HTTP 401)",
        "  UnavailableError: p503: No. (HTTP 503)",
    ]


@pytest.mark.parametrize(
    "clone", [lambda e: pickle.loads(pickle.dumps(e)), copy.deepcopy], ids=["pickle", "copy"]
)
async def test_errors_survive_pickling(serve, clone):
    reply = json_reply({"error": {"message": "No.", "code": "slow_down"}}, 429, {"retry-after": "7"})
    limited = CHAT.provider(serve(reply))
    broken = CHAT.provider(serve(CHAT.stream([CHAT.delta("Half")], headers={"x-request-id": "r-1"})))
    errors = [
        await error_of(limited, prompt=""),
        await error_of(limited),
        await error_of([limited, broken]),
        await error_of([limited, broken], stream=True),
    ]
    for error in errors:
        back = clone(error)
        assert (type(back), str(back), repr(vars(back))) == (type(error), str(error), repr(vars(error)))
        assert repr(back.__cause__) == repr(error.__cause__)
        assert repr(clone(error.attempts)) == repr(error.attempts)
    assert type(back) is StreamInterruptedError
    assert (back.partial.content, back.partial.headers["x-request-id"]) == ("Half", "r-1")
