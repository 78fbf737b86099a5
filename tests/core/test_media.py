"""Images, PDFs and audio."""

import base64

import pytest

from llmclient import (
    Anthropic,
    ChatMessage,
    Gemini,
    InvalidRequestError,
    LlmClient,
    Media,
    Ollama,
    OpenAIChat,
    OpenAIResponses,
    UnsupportedError,
    provider,
)
from tests.support.formats import CHAT, GEMINI, OLLAMA
from tests.support.scripted import PDF, PNG, WAV, preview, turns, user

IMAGE, PAPER, SOUND = Media("image/png", PNG), Media("application/pdf", PDF), Media("audio/wav", WAV)
PNG64, PDF64, WAV64 = (base64.b64encode(data).decode() for data in (PNG, PDF, WAV))
URL = "https://example.com/chart.png"
LINK = Media.from_url(URL)


@pytest.mark.parametrize(
    ("adapter", "media", "part"),
    [
        (
            Anthropic,
            IMAGE,
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG64}},
        ),
        (
            Anthropic,
            PAPER,
            {
                "type": "document",
                "source": {"type": "base64", "media_type": "application/pdf", "data": PDF64},
            },
        ),
        (
            Anthropic,
            Media("text/csv", b"\xef\xbb\xbfa,b"),
            {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "a,b"}},
        ),
        (Anthropic, LINK, {"type": "image", "source": {"type": "url", "url": URL}}),
        (OpenAIChat, IMAGE, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG64}"}}),
        (
            OpenAIChat,
            PAPER,
            {
                "type": "file",
                "file": {"filename": "file.pdf", "file_data": f"data:application/pdf;base64,{PDF64}"},
            },
        ),
        (OpenAIChat, SOUND, {"type": "input_audio", "input_audio": {"data": WAV64, "format": "wav"}}),
        (OpenAIResponses, LINK, {"type": "input_image", "image_url": URL, "detail": "auto"}),
        (
            OpenAIResponses,
            PAPER,
            {
                "type": "input_file",
                "filename": "file.pdf",
                "file_data": f"data:application/pdf;base64,{PDF64}",
            },
        ),
        (OpenAIResponses, SOUND, {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{WAV64}"}),
        (Gemini, SOUND, {"inlineData": {"mimeType": "audio/wav", "data": WAV64}}),
        (Gemini, LINK, {"fileData": {"mimeType": "image/png", "fileUri": URL}}),
        (Ollama, IMAGE, PNG64),
    ],
)
def test_each_formats_spelling(adapter, media, part):
    [turn] = turns(preview(adapter, [user("Look:", media)]).body)
    assert (turn.get("images") or turn.get("parts") or turn["content"])[-1] == part


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (Anthropic, user(SOUND)),
        (Anthropic, user(Media("text/plain", "né".encode("utf-16")))),
        (Anthropic, ChatMessage("assistant", IMAGE)),
        (OpenAIChat, user(Media.from_url("https://example.com/a.pdf"))),
        (OpenAIResponses, user(Media("image/heic", b"\0\0\0\x18ftypheic"))),
        (Ollama, user(PAPER)),
        (provider("deepseek:deepseek-v4-pro"), user(IMAGE)),
        (provider("groq:any"), user(Media("application/pdf", file_id="file-1"))),
        (provider("xai:grok-4.7"), user(Media("image/gif", b"GIF89a"))),
    ],
)
def test_a_part_that_a_provider_cannot_take_is_never_dropped(adapter, message):
    assert isinstance(preview(adapter, [user("Hi"), message, user("Well?")]).error, UnsupportedError)


async def test_a_url_is_passed_to_a_provider_that_fetches_and_never_fetched_here(serve):
    site, ollama, gemini = serve(), serve(), serve(GEMINI.answer("A chart."))
    async with LlmClient([OLLAMA.provider(ollama), GEMINI.provider(gemini)]) as client:
        response = await client.generate([user(Media.from_url(f"{site.url}/chart.png"))])
    assert [attempt.outcome for attempt in response.attempts] == ["skipped", "answered"]
    assert site.url.encode() in gemini.requests[0].body
    assert site.connections == ollama.connections == 0


async def test_a_file_is_read_once(serve, tmp_path):
    path = tmp_path / "chart.png"
    path.write_bytes(PNG)
    prompt = [user(Media.from_path(path))]
    path.unlink()
    servers = serve(CHAT.failure(503)), serve(CHAT.answer("A chart."))
    async with LlmClient(list(map(CHAT.provider, servers))) as client:
        await client.generate(prompt)
    assert all(PNG64.encode() in server.requests[0].body for server in servers)


@pytest.mark.parametrize(
    ("name", "data", "media_type"),
    [
        ("photo.PNG", b"\xff\xd8\xff\xe0", "image/jpeg"),
        ("photo.jpg", b"RIFF\n\0\0\0WEBP", "image/webp"),
        ("download", PDF, "application/pdf"),
        ("talk.WAV", WAV, "audio/wav"),
        ("talk.mp3", b"ID3", "audio/mpeg"),
    ],
)
def test_a_files_bytes_outrank_its_suffix(tmp_path, name, data, media_type):
    (tmp_path / name).write_bytes(data)
    assert Media.from_path(tmp_path / name) == Media(media_type, data, filename=name)


def test_data_urls_as_people_write_them():
    wrapped = base64.encodebytes(PNG * 9).decode()
    assert Media.from_url(f"data:image/PNG;base64,{wrapped}") == Media("image/png", PNG * 9)
    assert Media.from_url("data:text/plain;charset=utf-8,a%20b") == Media("text/plain", b"a b")


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Media.from_path("no-such.png"), "cannot read no-such.png"),
        (lambda: Media.from_bytes(b"", "image/png"), "is empty"),
        (lambda: Media.from_bytes(PNG64, "image/png"), "must be bytes"),
        (lambda: Media.from_bytes(PNG, 'image/png"}'), "not a media type"),
        (lambda: Media.from_bytes(PNG, "image/*"), "exact type"),
        (lambda: Media.from_url("chart.png"), "from_path"),
        (lambda: Media.from_url("data:image/png;base64,@@"), "malformed"),
    ],
)
def test_bad_media_is_named(make, why):
    with pytest.raises(InvalidRequestError, match=why):
        make()
