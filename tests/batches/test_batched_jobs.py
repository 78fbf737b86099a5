"""`generate_many(batch=...)` against a scripted vendor."""

import json
import threading
from decimal import Decimal

import anyio
import pytest
from pydantic import BaseModel

from llmclient import (
    AuthenticationError,
    Batch,
    BulkPrompt,
    ChatMessage,
    ConfigurationError,
    InvalidRequestError,
    InvalidResponseError,
    LlmClient,
    Price,
    Response,
    ResponseCache,
    SyncLlmClient,
    Tenant,
    WebSearch,
)
from llmclient.batches.anthropic import AnthropicBatches
from llmclient.clouds.azure import AzureChat
from llmclient.translate.hosted import CLAUDE_TOOLS
from tests.batches.running import QUICK, leave_when, polled, run, texts
from tests.support.answering import answer
from tests.support.batches import NO_LINE, Vendor, adapter
from tests.support.calls import until
from tests.support.formats import ANTHROPIC, CHAT, OLLAMA
from tests.support.hooks import Hook, fake_of
from tests.support.server import Reply, json_reply


class Review(BaseModel):
    stars: int


async def test_results_are_matched_by_id_and_cost_half(kind, server, vendor):
    client = LlmClient(adapter(kind, server), prices={"test-model": Price(2, 10)})
    prompts = ["a", BulkPrompt("007", "b"), 5, BulkPrompt(7, [{"role": "user", "content": "é\u2028😀"}])]
    results = await run(client, prompts)
    assert texts(results) == ["A", "B", "InvalidRequestError", "É\u2028😀"]
    assert [result.id for result in results] == [None, "007", None, 7]
    assert (vendor.submitted, vendor.live, vendor.files) == ([["a", "b", "é\u2028😀"]], [], {})
    live = await client.generate("a")
    assert vendor.live[0].body == next(iter(vendor.jobs.values())).items[0].body
    assert (results[0].response.message, results[0].response.usage) == (live.message, live.usage)
    assert results[0].response.cost * 2 == live.cost == Decimal("0.000092")
    await client.aclose()


async def test_listed_prices_have_the_discount(server):
    model = "claude-haiku-4-5"
    client = LlmClient(adapter("anthropic", server), prices={"test-model": f"anthropic:{model}"})
    live = await client.generate("a")
    assert (await run(client, ["a"]))[0].response.cost * 2 == live.cost > 0


def test_on_trio(server):
    assert texts(anyio.run(run, LlmClient(adapter("openai", server)), ["a", "b"], backend="trio")) == [
        "A",
        "B",
    ]


async def test_what_fails_goes_down_the_chain(kind, serve, server, vendor):
    def decide(item):
        special = {"refused": item.wire.failure(400), "down": item.wire.failure(503), "lost": NO_LINE}
        return special.get(item.text, '{"stars": 5}' if item.text == "good" else "no JSON")

    vendor.decide = decide
    second = Vendor(lambda item: item.wire.failure(400) if item.text == "lost" else '{"stars": 2}')
    last = serve(OLLAMA.answer('{"stars": 1}'))
    chain = [adapter(kind, server), adapter("anthropic", serve(second)), OLLAMA.provider(last)]
    prompts = ["good", "refused", "down", "lost", "invalid"]
    results = await run(LlmClient(chain), prompts, output=Review, output_retries=0)
    assert [result.response.output.stars for result in results] == [5, 2, 2, 1, 2]
    assert (vendor.submitted, second.submitted, len(last.requests)) == ([prompts], [prompts[1:]], 1)
    assert [[type(a.error).__name__ for a in result.response.attempts[:-1]] for result in results] == [
        [],
        ["BadRequestError"],
        ["UnavailableError"],
        ["UnavailableError", "BadRequestError"],
        ["OutputValidationError"],
    ]


async def test_invalid_output_is_corrected_in_another_batch(server, vendor):
    vendor.decide = lambda item: (
        '{"stars": 3}' if item.text != "fixable" and "fixable" in str(item.body) else "?"
    )
    fixed, hopeless = await run(LlmClient(adapter("openai", server)), ["fixable", "hopeless"], output=Review)
    assert fixed.response.output == Review(stars=3)
    assert (hopeless.error.response.content, len(hopeless.error.attempts)) == ("?", 2)
    assert [len(prompts) for prompts in vendor.submitted] == [2, 2]


async def test_a_tool_call_comes_back(kind, server, vendor):
    def weather(city: str):
        """The weather."""

    vendor.decide = lambda item: answer(item.request)
    [result] = await run(LlmClient(adapter(kind, server)), ["a"], tools=[weather])
    assert [call.name for call in result.response.tool_calls] == ["weather"]


async def test_a_turn_that_pauses_is_answered_live(server, vendor, journal):
    paused = json_reply({**ANTHROPIC.whole("So far"), "stop_reason": "pause_turn"})
    vendor.decide = lambda item: paused if item.id else "Whole"
    client = LlmClient(adapter("anthropic", server, quirks={"hosted_tools": CLAUDE_TOOLS}))
    results = await run(client, ["a"], tools=[WebSearch()], cache=True, journal=journal)
    assert (texts(results), len(vendor.jobs), len(vendor.live)) == (["Whole"], 1, 1)


@pytest.mark.parametrize("status, extra", [("200", None), (200.0, float("nan"))])
async def test_a_line_as_other_servers_write_it(server, vendor, status, extra):
    def rewrite(job, reply):
        vendor.end(job, "completed")
        response = job.lines[0]["response"]
        response.update(status_code=status, body=json.dumps(response["body"]), seconds=extra)
        return reply

    vendor.on_create = rewrite
    assert texts(await run(LlmClient(adapter("openai", server), retries=0), ["a"])) == ["A"]


async def test_an_expired_job_keeps_its_answers_and_the_rest_is_retried(kind, server, vendor):
    vendor.partly, vendor.on_create = 1, lambda job, reply: vendor.end(job, "expired") or reply
    results = await run(LlmClient(adapter(kind, server), retries=1), ["a", "b", "c"])
    assert texts(results) == ["A", "B", "UnavailableError"]
    assert (results[2].error.code, vendor.submitted) == ("batch_expired", [["a", "b", "c"], ["b", "c"]])


async def test_one_bad_line_does_not_fail_the_others(server, vendor):
    def validate(job, reply):
        job.errors = [{"line": n, "message": "Bad."} for n, i in enumerate(job.items, 1) if i.text == "bad"]
        job.state = "failed" if job.errors else job.state
        return reply

    vendor.on_create = validate
    assert texts(await run(LlmClient(adapter("openai", server)), ["a", "bad", "c"])) == [
        "A",
        "BadRequestError",
        "C",
    ]


async def test_a_job_too_large_for_the_accounts_queue_goes_in_pieces(server, vendor):
    def admit(job, reply):
        if len(job.items) > 2:
            job.state, job.errors = "failed", [{"code": "token_limit_exceeded", "message": "Full."}]
        return reply

    vendor.on_create = admit
    assert texts(await run(LlmClient(adapter("openai", server)), list("abcdefg"))) == list("ABCDEFG")
    assert not vendor.files


async def test_it_splits_by_count_and_by_size(server, vendor, monkeypatch):
    monkeypatch.setattr(AnthropicBatches, "most_items", 3)
    monkeypatch.setattr(AnthropicBatches, "most_bytes", 5000)
    prompts = [*"abcd", "x" * 3000, "y" * 3000]
    assert texts(await run(LlmClient(adapter("anthropic", server)), prompts)) == [p.upper() for p in prompts]
    assert sorted(map(len, vendor.submitted)) == [1, 2, 3]


async def test_at_the_deadline_the_rest_is_answered_live(kind, server, vendor):
    vendor.is_paused, vendor.partly = True, 1
    client = LlmClient(adapter(kind, server))
    await client.generate("warm")
    assert texts(await run(client, list("abc"), Batch(poll=5, deadline=0.3))) == list("ABC")
    assert [job.state for job in vendor.jobs.values()] == ["cancelled"]
    assert sorted(item.text for item in vendor.live) == ["b", "c", "warm"]


async def test_a_create_with_no_answer_is_found_and_not_sent_again(kind, server, vendor):
    await run(LlmClient(adapter(kind, server)), ["x", "y"])  # Another job of the same size.
    vendor.on_create = lambda job, reply: Reply(status=None, end="reset")
    assert texts(await run(LlmClient(adapter(kind, server)), ["a", "b"])) == ["A", "B"]
    assert vendor.submitted == [["x", "y"], ["a", "b"]]


async def test_a_create_that_came_to_nothing_is_sent_again(kind, server, vendor):
    await run(LlmClient(adapter(kind, server)), ["x", "y"])

    def lose(job, reply):
        vendor.on_create = lambda job, reply: reply
        del vendor.jobs[job.id]
        return CHAT.failure(500)

    vendor.on_create = lose
    assert texts(await run(LlmClient(adapter(kind, server)), ["a", "b"])) == ["A", "B"]
    assert (vendor.submitted, vendor.files) == ([["x", "y"], ["a", "b"]], {})


async def test_an_upload_with_no_answer_leaves_no_file(server, vendor):
    server.script(lambda request: vendor(request) and Reply(status=None, end="reset"), vendor)
    assert texts(await run(LlmClient(adapter("openai", server)), ["a"])) == ["A"]
    assert not vendor.files


@pytest.mark.parametrize(
    "fault", [Reply([b'{"custom_id"'], end="close"), Reply(b"<html>Sign in</html>"), Reply()]
)
async def test_a_broken_download_is_fetched_again(server, vendor, fault):
    server.script(vendor, vendor, fault, vendor)
    assert texts(await run(LlmClient(adapter("anthropic", server), retries=0), ["a"])) == ["A"]
    assert len(vendor.jobs) == 1


async def test_results_that_can_never_be_read_stop_the_job(server, vendor):
    server.script(vendor, vendor, Reply(b"<html>Sign in</html>"))
    with pytest.raises(InvalidResponseError, match="not JSON Lines"):
        await run(LlmClient(adapter("anthropic", server)), ["a"])
    assert len(vendor.jobs) == 1


async def test_leaving_without_a_journal_cancels_the_job(kind, server, vendor):
    vendor.is_paused, ended = True, []
    client = LlmClient(
        adapter(kind, server), hooks=[Hook(ended=lambda call, error: ended.append(error.code))]
    )
    await leave_when(polled(server), client, ["a", "b"])
    assert ([job.state for job in vendor.jobs.values()], vendor.files) == (["cancelled"], {})
    assert ended == ["cancelled"] * 2


def test_closing_the_client_cancels_a_job_that_has_no_journal(server, vendor):
    def prompts():
        yield "a"
        yield 5  # Its error is a result that comes while the job is running.

    async def leave_by_closing():
        async with LlmClient(adapter("anthropic", server)) as client:
            results = client.generate_many(prompts(), batch=QUICK)
            await anext(results)
            await until(lambda: len(vendor.jobs) == 2)

    vendor.is_paused = True
    with SyncLlmClient(adapter("anthropic", server)) as client:
        results = client.generate_many(list(prompts()), batch=QUICK)
        next(results)
        anyio.run(until, lambda: vendor.jobs)
    anyio.run(leave_by_closing)
    assert [job.state for job in vendor.jobs.values()] == ["cancelled"] * 2


async def test_a_chain_with_no_batch_api_is_an_error(serve):
    server = serve(CHAT.failure(404))
    with pytest.raises(ConfigurationError, match="has a batch API"):
        LlmClient(OLLAMA.provider(server)).generate_many(["a"], batch=True)
    with pytest.raises(ConfigurationError, match="has no batch API"):
        await run(LlmClient([CHAT.provider(server), OLLAMA.provider(server)]), ["a"])
    assert {request.path.partition("?")[0] for request in server.requests} == {"/v1/files"}


async def test_it_begins_at_the_first_provider_with_a_batch_api(serve, server):
    first = serve(OLLAMA.answer("live"))
    assert texts(await run(LlmClient([OLLAMA.provider(first), adapter("gemini", server)]), ["a"])) == ["A"]


async def test_a_wrong_key_stops_the_job_and_is_masked(serve):
    server = serve(CHAT.failure(401, "Bad key test-key-0001."))
    with pytest.raises(AuthenticationError) as caught:
        await run(LlmClient(adapter("anthropic", server)), list("abcd"))
    assert "test-key" not in str(caught.value)
    assert len(server.requests) == 1


async def test_azure_keeps_batches_outside_the_deployment(server):
    azure = AzureChat("mini", base_url=server.url, api_version="2024-10-21", api_key="test-key-0001")
    assert texts(await run(LlmClient(azure), ["a"])) == ["A"]
    assert [request.path for request in server.requests[:2]] == [
        "/openai/files?api-version=2024-10-21",
        "/openai/batches?api-version=2024-10-21",
    ]


async def test_azure_is_given_time_to_import_the_file(serve, vendor):
    def importing(request):
        if request.path == "/openai/v1/files":
            return json_reply({**json.loads(vendor(request).body), "status": "pending"})
        if (request.method, request.path) == ("GET", "/openai/v1/files/file1"):
            return json_reply({"id": "file1", "status": "processed"})
        return vendor(request)

    server = serve(importing)
    azure = AzureChat("mini", base_url=server.url, api_key="test-key-0001")
    assert texts(await run(LlmClient(azure), ["a"])) == ["A"]
    assert [request.path for request in server.requests[1:3]] == [
        "/openai/v1/files/file1",
        "/openai/v1/batches",
    ]


@pytest.mark.parametrize("name, upload", [("groq", "/v1/files"), ("together", "/v1/files/upload")])
async def test_vendors_that_copy_openai(server, vendor, name, upload):
    vendor.on_create = lambda job, reply: Reply(status=None, end="reset")
    assert texts(await run(LlmClient(adapter(name, server)), ["a"])) == ["A"]
    assert (server.requests[0].path, len(vendor.jobs), vendor.files) == (upload, 1, {})


async def test_hooks_run_once_for_each_prompt_and_choose_its_tenant(server, vendor):
    seen = []

    def before(call):
        seen.append(("before", call.id))
        text = call.messages[0].text
        if text == "known":
            return Response.from_content("from a hook")
        tenant = Tenant(text[0], credentials={"main": f"key-of-tenant-{text[0]}"})
        return call.map_text(lambda text: text.replace("secret", "x")).replace(tenant=tenant)

    hook = Hook(
        before=before,
        after=lambda call, response: response.replace(content=f"{response.content}/{call.messages[0].text}"),
        ended=lambda call, outcome: seen.append(("ended", call.id)),
    )
    client = LlmClient(adapter("anthropic", server, name="main"), hooks=[hook])
    results = await run(client, ["a secret", "b", "a2", "known"])
    assert texts(results) == ["A X/a x", "B/b", "A2/a2", "from a hook/known"]
    assert sorted(vendor.submitted) == [["a x", "a2"], ["b"]]
    assert {request.headers["x-api-key"] for request in server.requests} == {
        "key-of-tenant-a",
        "key-of-tenant-b",
    }
    assert len(seen) == len(set(seen)) == 8


async def test_batches_and_live_calls_share_the_response_cache(server, vendor, tmp_path):
    client = LlmClient(adapter("openai", server), response_cache=ResponseCache(tmp_path / "cache.db"))
    await client.generate("a")
    results = await run(client, ["a", "b", "b"])
    assert [result.response.cached for result in results] == [True, False, False]
    assert (await client.generate("b")).cached
    assert vendor.submitted == [["b", "b"]]
    await client.aclose()


@pytest.mark.parametrize("batch", [False, QUICK])
async def test_only_the_shared_prefix_is_marked_for_caching(server, vendor, batch):
    examples = [ChatMessage("user", "example"), ChatMessage("assistant", "label")]
    prompts = [[*examples, ChatMessage("user", text)] for text in "abc"]
    await run(
        LlmClient(adapter("anthropic", server)), prompts, batch, system="Rules", cache=True, concurrency=1
    )
    items = vendor.live or next(iter(vendor.jobs.values())).items
    assert all("cache_control" in item.body["system"][0] for item in items)
    marks = [["cache_control" in json.dumps(turn) for turn in item.body["messages"]] for item in items]
    assert marks == [[False] * 3, [False, True, False], [False, True, False]]


async def test_the_bar_shows_what_is_queued(server, capsys):
    client = LlmClient(adapter("anthropic", server), prices={"test-model": Price(100, 100)})
    await run(client, iter(["a", "b", 5]), progress=True)
    shown = capsys.readouterr().err
    assert "2 queued, 1 failed" in shown
    assert "3/3" in shown and "0 queued, 1 failed, $0.0018" in shown


def test_the_blocking_client_reads_lazy_prompts_in_its_own_thread(server, vendor):
    threads = set()

    def prompts():
        for number in range(120):
            threads.add(threading.current_thread())
            yield BulkPrompt(number, f"p{number}")
        raise OSError("the input broke")

    results = {}
    with SyncLlmClient(adapter("anthropic", server)) as client, pytest.raises(OSError, match="broke"):
        for result in client.generate_many(prompts(), batch=QUICK):
            results[result.id] = result.response.content
    assert results == {number: f"P{number}" for number in range(120)}
    assert (threads, len(vendor.jobs)) == ({threading.current_thread()}, 1)


async def test_a_fake_answers_in_the_place_of_a_batch(server):
    client = LlmClient(adapter("anthropic", server))
    with client.override(fake_of("fake")):
        assert texts(await run(client, ["a"])) == ["fake"]


async def test_ids_come_back_from_a_live_job(server):
    results = await run(
        LlmClient(adapter("openai", server)), [BulkPrompt("x", "a"), BulkPrompt(1.5, "b")], False
    )
    assert ([result.id for result in results], texts(results)) == (["x", 1.5], ["A", "InvalidRequestError"])


@pytest.mark.parametrize("options", [{"batch": "yes"}, {"batch": 30}, {"retry_failed": True}])
def test_wrong_arguments_are_named(server, options):
    with pytest.raises(InvalidRequestError, match=next(iter(options))):
        LlmClient(adapter("openai", server)).generate_many(["a"], **options)


@pytest.mark.parametrize("terms", [{"poll": 0}, {"poll": float("inf")}, {"deadline": "1h"}])
def test_wrong_terms_are_named(terms):
    with pytest.raises(InvalidRequestError, match=next(iter(terms))):
        Batch(**terms)


@pytest.mark.parametrize(
    "options", [{}, {"max_tokens": 60_000}, {"reasoning": "high"}, {"hedge_after": 1}], ids=str
)
async def test_a_batch_never_asks_for_a_stream(kind, server, vendor, options):
    """A live call streams on the wire when it may be long or is hedged. A batch API refuses that."""
    client = LlmClient(adapter(kind, server, "claude-sonnet-5-6" if kind == "anthropic" else "test-model"))
    assert texts(await run(client, ["a"], **options)) == ["A"]
    [job] = vendor.jobs.values()
    assert not job.items[0].body.get("stream") and vendor.live == []
