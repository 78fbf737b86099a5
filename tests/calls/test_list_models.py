import itertools
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import pytest

from llmclient import InvalidResponseError, UnsupportedError
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES
from tests.support.lookups import MODELS, look_up
from tests.support.server import json_reply
from tests.support.threaded import make_client

CURSORS = {ANTHROPIC: "after_id", CHAT: "after", GEMINI: "pageToken"}


def page(wire, name, cursor=None):
    if wire is GEMINI:
        return json_reply({"models": [{"name": f"models/{name}"}], "nextPageToken": cursor})
    return json_reply({"data": [{"id": name}], "has_more": cursor is not None, "last_id": cursor or name})


async def listed(chain, **options):
    async with make_client(chain, **{"retries": 0, **options}) as client:
        return await client.list_models()


async def test_each_format_lists(serve, wire, engine):
    models = await listed(wire.provider(server := serve(look_up), name="a"), engine=engine)
    assert [(model.provider, model.id) for model in models] == [("a", name) for name in MODELS]
    [request] = server.requests
    path = {GEMINI: "/v1beta/models", OLLAMA: "/api/tags"}.get(wire, "/v1/models")
    assert (request.method, urlsplit(request.path).path, request.body) == ("GET", path, b"")
    assert "test-key-0001" in str(request.headers)


async def test_what_the_provider_says_of_a_model(serve):
    row = {
        "id": "a",
        "display_name": "A",
        "created_at": "2026-01-02T00:00:00Z",
        "max_input_tokens": 9,
        "max_tokens": 3,
    }
    odd = {"id": "b", "display_name": 1, "created": 1e30, "context_length": "long"}
    a, b, c = await listed(
        ANTHROPIC.provider(serve(json_reply({"data": [row, odd, {"id": "c", "created": 60}]})))
    )
    assert (a.display_name, a.max_input_tokens, a.max_output_tokens, a.raw) == ("A", 9, 3, row)
    assert (a.created, c.created) == (
        datetime(2026, 1, 2, tzinfo=UTC),
        datetime(1970, 1, 1, 0, 1, tzinfo=UTC),
    )
    assert (b.display_name, b.created, b.max_input_tokens) == (None, None, None)


@pytest.mark.parametrize(
    ("wire", "body", "ids"),
    [
        (CHAT, [{"id": "a"}], ["a"]),
        (RESPONSES, {"data": None}, []),
        (GEMINI, {}, []),
        (OLLAMA, {"models": []}, []),
    ],
)
async def test_bare_and_empty_lists(serve, wire, body, ids):
    assert [model.id for model in await listed(wire.provider(serve(json_reply(body))))] == ids


@pytest.mark.parametrize("body", [{"status": "ok"}, 7, {"data": [{"id": 1}], "models": [{"name": 1}]}])
async def test_something_else_is_no_empty_list(serve, wire, body):
    with pytest.raises(InvalidResponseError):
        await listed(wire.provider(serve(json_reply(body))))


@pytest.mark.parametrize("wire", CURSORS, ids=repr)
async def test_all_pages_are_read_and_a_cursor_stays_text(serve, wire):
    cursor = "a+b/c=&d#é"
    server = serve(page(wire, "a", cursor), wire.failure(503), page(wire, "b", "next"), page(wire, "c"))
    assert [model.id for model in await listed(wire.provider(server), retries=1)] == ["a", "b", "c"]
    sent = [parse_qs(urlsplit(request.path).query).get(CURSORS[wire]) for request in server.requests]
    assert sent == [None, [cursor], [cursor], ["next"]]


@pytest.mark.parametrize(("cursors", "requests"), [(itertools.cycle("ab"), 3), (itertools.count(), 1000)])
async def test_a_list_that_never_ends_is_an_error(serve, cursors, requests):
    server = serve(lambda request: page(GEMINI, "a", str(next(cursors))))
    with pytest.raises(InvalidResponseError, match="does not end"):
        await listed(GEMINI.provider(server), retries=2)
    assert len(server.requests) == requests


async def test_two_providers_pages_are_never_mixed(serve):
    first, second = serve(page(ANTHROPIC, "a", "a"), ANTHROPIC.failure(500)), serve(look_up)
    models = await listed([ANTHROPIC.provider(first), ANTHROPIC.provider(second)])
    assert [model.id for model in models] == MODELS
    assert [request.path for request in second.requests] == ["/v1/models?limit=1000"]


async def test_a_model_in_this_process_has_no_list():
    with pytest.raises(UnsupportedError, match="cannot list"):
        await listed("local:some/model")
