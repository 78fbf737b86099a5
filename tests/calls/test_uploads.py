import asyncio
import itertools
import os

import pytest

from llmclient import (
    Budget,
    BudgetExceededError,
    ChatMessage,
    LlmClient,
    Media,
    MemoryState,
    ResponseCache,
    Tenant,
    ToolCall,
    ToolResult,
    UnsupportedError,
    provider,
)
from tests.support.calls import ask, codes
from tests.support.formats import FORMATS
from tests.support.hooks import ANTHROPIC, CHAT
from tests.support.server import Reply, json_reply

APIS = {"Anthropic": "anthropic", "OpenAIChat": "openai", "OpenAIResponses": "openai", "Gemini": "gemini"}
WIRES = [wire for wire in FORMATS if wire.adapter.__name__ in APIS]


def pdf(size=200, **more):
    return Media("application/pdf", b"%PDF-" + os.urandom(size // 2).hex().encode(), **more)


def turn(*media):
    return [ChatMessage("user", [*media, "Sum it up."])]


def files_api(wire, states=("ACTIVE",)):
    numbers, states = itertools.count(1), iter(states)

    def reply(request):
        if "/files" not in request.path:
            return wire.answer("Hello")(request)
        if request.headers.get("x-goog-upload-command") == "start":
            return Reply(headers={"x-goog-upload-url": "https://elsewhere.invalid/x?upload_id=a%26b"})
        name = f"made-{next(numbers) if request.method == 'POST' else 1}"
        file = {
            "name": f"files/{name}",
            "uri": f"https://files.invalid/{name}",
            "state": next(states, "ACTIVE"),
        }
        return json_reply({"id": name, **file, "file": file})

    return reply


def limited(wire, server, **options):
    quirks = {"inline_bytes": {"image/.+": 50, "*": 150}, "uploads": APIS[wire.adapter.__name__]}
    return wire.provider(server, quirks=quirks, **options)


def carrying(server, media):
    return [request for request in server.requests if media.data in request.body]


@pytest.mark.parametrize("wire", WIRES, ids=repr)
async def test_large_media_is_uploaded_once_and_expires(serve, wire, stream):
    server, large, small = serve(files_api(wire)), pdf(filename='a"\r\nb/é.PDF'), pdf(10)
    client, prompt = LlmClient(limited(wire, server)), turn(small, large)
    responses = await asyncio.gather(*[ask(client, prompt, stream, upload=True) for _ in range(3)])
    (upload,) = carrying(server, large)
    assert b"86400" in upload.body or upload.path.endswith("upload_id=a%26b&upload_protocol=resumable")
    assert not carrying(server, small) and b"made-1" in server.requests[-1].body
    assert all("media_uploaded" in codes(response) for response in responses)
    assert prompt[0].parts[1] is large


async def test_without_leave_the_provider_is_passed_over_unasked(serve):
    first, second = serve(files_api(ANTHROPIC)), serve(CHAT.answer("Hello"))
    response = await LlmClient([limited(ANTHROPIC, first), CHAT.provider(second)]).generate(
        turn(pdf(100), pdf(100))
    )
    assert "upload=True" in str(response.attempts[0].error) and first.requests == []


@pytest.mark.parametrize(
    ("spec", "size"), [("anthropic:claude-sonnet-4-6", 8_000_000), ("bedrock:any", 4_000_000)]
)
def test_vendors_limits_are_known(spec, size):
    client = LlmClient(provider(spec, api_key="key", base_url="http://127.0.0.1:1"))
    (over,), (under,) = (client.preview(turn(Media("image/png", bytes(n)))) for n in (size, 1000))
    assert isinstance(over.error, UnsupportedError) and under.error is None


@pytest.mark.parametrize(
    ("spec", "size", "fits"),
    [
        ("anthropic:claude-sonnet-4-6", 25_000_000, True),
        ("foundry:claude-sonnet-4-6", 25_000_000, False),
        ("bedrock:anthropic.claude-sonnet-4-6", 16_000_000, False),
    ],
)
def test_claudes_requests_have_a_limit_on_each_platform(spec, size, fits):
    client = LlmClient(provider(spec, api_key="key", base_url="http://127.0.0.1:1"))
    (sent,) = client.preview(turn(Media("application/pdf", bytes(size))))
    assert sent.error is None if fits else f"at most {size - 1_000_000:,}" in str(sent.error)


@pytest.mark.parametrize("wire", [wire for wire in WIRES if wire is not ANTHROPIC], ids=repr)
async def test_a_pdf_that_would_not_be_read_is_not_uploaded(serve, wire):
    server = serve(files_api(wire))
    client = LlmClient(limited(wire, server))
    with pytest.raises(UnsupportedError, match="even as an uploaded file"):
        await client.generate(turn(Media("application/pdf", bytes(51 * 2**20))), upload=True)
    assert server.requests == []


async def test_chat_completions_cannot_refer_to_an_uploaded_image(serve):
    server, backup = serve(files_api(CHAT)), serve(files_api(ANTHROPIC))
    client = LlmClient([limited(CHAT, server, name="p"), limited(ANTHROPIC, backup, name="q")])
    for sizes in ([60], [49, 48, 47, 46]):
        response = await client.generate(turn(*[Media("image/png", bytes(n)) for n in sizes]), upload=True)
        assert (response.provider, server.requests) == ("q", [])


async def test_an_id_goes_to_no_other_account_tenant_or_provider(serve):
    server, backup, large = serve(files_api(ANTHROPIC)), serve(CHAT.answer("Hello")), pdf()
    keys = iter(["key-1", "key-2", "key-3"])
    client = LlmClient(
        [limited(ANTHROPIC, server, name="p"), CHAT.provider(backup)], defaults={"upload": True}
    )
    rotating = Tenant("c", {"p": lambda: next(keys)})
    for tenant in [None, Tenant("a"), Tenant("b"), Tenant("b", {"p": "key-of-b"}), rotating, rotating]:
        await client.generate(turn(large), tenant=tenant)
    assert len(server.requests) == 12
    for number, (upload, chat) in enumerate(zip(server.requests[::2], server.requests[1::2], strict=True), 1):
        assert f"made-{number}".encode() in chat.body
        assert upload.headers["x-api-key"] == chat.headers["x-api-key"]
    server.script(ANTHROPIC.failure(500))
    await client.generate(turn(large))
    assert b"made-" not in backup.requests[0].body and b"file_data" in backup.requests[0].body


async def test_a_failed_upload_falls_back_and_is_tried_afresh(serve):
    server, large = serve(ANTHROPIC.failure(500), files_api(ANTHROPIC)), pdf()
    client = LlmClient(
        [limited(ANTHROPIC, server, name="p"), CHAT.provider(serve(CHAT.answer("Hi")), name="q")]
    )
    assert [(await client.generate(turn(large), upload=True)).provider for _ in range(2)] == ["q", "p"]


async def test_a_deleted_file_is_uploaded_again(serve):
    api, large = files_api(ANTHROPIC), pdf()
    server = serve(api, ANTHROPIC.failure(404, "File not found: made-1"), api)
    await LlmClient(limited(ANTHROPIC, server)).generate(turn(large), upload=True)
    assert len(carrying(server, large)) == 2 and b"made-2" in server.requests[-1].body


async def test_gemini_is_asked_once_the_file_is_ready(serve):
    server = serve(files_api(WIRES[-1], ["PROCESSING", "ACTIVE"]))
    await LlmClient(limited(WIRES[-1], server)).generate(turn(pdf()), upload=True)
    assert [(r.method, r.path) for r in server.requests][2] == ("GET", "/v1beta/files/made-1")


async def test_nothing_is_uploaded_for_a_preview_or_a_call_that_cannot_be_sent(serve):
    server = serve(files_api(ANTHROPIC))
    client = LlmClient(limited(ANTHROPIC, server), defaults={"upload": True})
    history = [
        *turn(),
        ChatMessage("assistant", [ToolCall("call_1", "f", {})]),
        ChatMessage("tool", [ToolResult("call_1", [pdf()])]),
    ]
    assert "upload-" in str(client.preview(history)[0].body)
    with pytest.raises(UnsupportedError, match="video"):
        await client.generate(turn(Media("video/mp4", bytes(200))))
    assert server.requests == []


async def test_the_response_cache_tells_two_files_apart(serve, tmp_path):
    client = LlmClient(
        limited(ANTHROPIC, serve(files_api(ANTHROPIC))), response_cache=ResponseCache(tmp_path)
    )
    one, other = pdf(), pdf()
    assert [(await client.generate(turn(media), upload=True)).cached for media in (one, other, one)] == [
        False,
        False,
        True,
    ]


async def test_nothing_is_uploaded_for_a_call_that_the_budget_does_not_cover(serve):
    server = serve(files_api(ANTHROPIC))
    client = LlmClient(limited(ANTHROPIC, server), state=MemoryState(), defaults={"upload": True})
    with pytest.raises(BudgetExceededError):
        await client.generate(turn(pdf()), tenant=Tenant("a", budget=Budget(tokens=100)))
    assert server.requests == []
    rich = Tenant("b", budget=Budget(tokens=100_000))
    response = await client.generate(turn(pdf()), tenant=rich)
    assert (await client.spend(rich)).tokens == response.usage.total_tokens
