"""`--schema`, `--search` and `--document`."""

import json
from pathlib import Path

import pytest

from tests.cli.helpers import HOSTILE, SPELT_OUT
from tests.support.formats import CHAT

CITED = CHAT.answer('<cite id="1" quote="at 06:10">It is at ten', " past six.</cite>")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_document_is_cited(cli, server, encoding):
    Path("tides.md").write_text("High tide is at 06:10.\r\n", encoding)
    server.script(CITED)
    expected = 'It is at ten past six.\n\nSources:\n- tides.md\n  "at 06:10"\n'
    assert cli("-d", "tides.md", "When?").out == expected
    assert cli("chat", stdin=b"/document tides.md\nWhen?\n").out == expected
    assert json.loads(cli("--json", "-d", "tides.md", "When?").out)["citations"][0]["title"] == "tides.md"


def test_a_stored_conversation_keeps_its_documents(cli, server):
    Path("tides.md").write_text("High tide is at 06:10.")
    assert "cites no source" in cli("-C", "trip", "-d", "tides.md", "Hi").err
    server.script(CITED)
    assert "- tides.md" in cli("-C", "trip", "When?").out


@pytest.mark.parametrize(("data", "message"), [(b"\n", "is empty"), (b"\x89PNG\r\n\x1a\n", "use --attach")])
def test_what_cannot_be_cited_is_refused(cli, server, data, message):
    Path("file").write_bytes(data)
    assert message in cli("-d", "file", "Hi").err and server.requests == []


def test_search_lists_each_source_once_and_as_text(cli, server, monkeypatch):
    monkeypatch.setenv("OPENROUTER_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENROUTER_API_KEY", "test-key-0001")
    cited = {
        "type": "url_citation",
        "url_citation": {"url": "https://example.com/\x1b", "title": f"A\n{HOSTILE}"},
    }
    server.script(
        CHAT.stream([CHAT.delta("Noon."), CHAT.chunk({"annotations": [cited] * 2}), *CHAT.closing("")])
    )
    sources = f"Sources:\n- A {SPELT_OUT}, https://example.com/\\x1b\n"
    assert cli("--search", "-m", "openrouter:a/b", "When?").out == f"Noon.\n\n{sources}"
    assert "web" in server.requests[0].body.decode()
    unasked = cli("-m", "openrouter:a/b", "When?")
    assert (unasked.out, unasked.err) == ("Noon.\n", sources)


def test_a_model_that_cannot_search_does_not_answer(cli, server):
    result = cli("--search", "When?")
    assert (result.status, server.requests) == (1, []) and "search" in result.err


def test_a_schema_gives_only_valid_json(cli, server):
    Path("s.json").write_text(
        '{"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}'
    )
    server.script(CHAT.answer('{"n": "x"}'), CHAT.answer('```json\n{"n": 1}\n```'))
    assert cli("--schema", "s.json", "Hi").out == '{"n":1}\n'
    assert cli("chat", "--schema", "s.json", stdin=b"a\nb\n").out == '{"n":1}\n' * 2
    assert json.loads(cli("--json", "--schema", "s.json", "Hi").out)["output"] == {"n": 1}
    server.script(CHAT.answer("No."))
    result = cli("--schema", "s.json", "Hi")
    assert (result.status, result.out) == (1, "")
