"""A job stops once no provider's key or account works."""

import itertools
import threading

import anyio
import pytest

from llmclient import AllProvidersFailedError, AuthenticationError, BillingError, LlmClient, SyncLlmClient
from tests.support.formats import CHAT

on_both = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def by_prompt(request):
    text = request.json["messages"][-1]["content"]
    return CHAT.failure(int(text)) if text.isdigit() else CHAT.answer(text)(request)


def drain(chain, prompts, backend="asyncio", on_result=lambda results: None, **options):
    """The results, and the error that ended them."""

    async def main():
        results = []
        with anyio.fail_after(30):
            async with LlmClient(chain, retries=0) as client, client.generate_many(prompts, **options) as job:
                try:
                    async for result in job:
                        results.append(result)
                        on_result(results)
                except Exception as error:
                    return results, error
        return results, None

    return anyio.run(main, backend=backend)


@on_both
@pytest.mark.parametrize(("status", "kind"), [(401, AuthenticationError), (402, BillingError)])
def test_no_prompt_is_read_after_the_third_refusal(serve, backend, status, kind):
    server, numbers = serve(CHAT.failure(status)), itertools.count()
    results, error = drain(CHAT.provider(server), (f"q{n}" for n in numbers), backend, concurrency=1)
    assert isinstance(error, kind) and error is results[2].error
    assert (len(results), len(server.requests), next(numbers)) == (3, 3, 3)


@on_both
def test_calls_in_flight_are_given_out_though_the_source_stalls(serve, backend):
    gate = threading.Event()
    server = serve(
        lambda request: (
            CHAT.answer("Late.", delay=gate)(request) if b"slow" in request.body else by_prompt(request)
        )
    )

    async def prompts():
        for prompt in ("slow", "401", "402", "401"):
            yield prompt
        await anyio.sleep_forever()

    results, error = drain(
        CHAT.provider(server), prompts(), backend, lambda so_far: len(so_far) == 3 and gate.set()
    )
    assert (len(results), results[3].response.content, error) == (4, "Late.", results[2].error)


def test_any_other_result_starts_the_count_again(serve):
    prompts = ["401", "401", "fine", "402", "401", "400", "401", "401"]
    results, error = drain(CHAT.provider(serve(by_prompt)), prompts, concurrency=1)
    assert (len(results), error) == (8, None)


@pytest.mark.parametrize(
    ("status", "count", "kind"), [(402, 3, AllProvidersFailedError), (400, 7, type(None))]
)
def test_every_provider_must_be_locked_out(serve, status, count, kind):
    chain = [CHAT.provider(serve(CHAT.failure(401))), CHAT.provider(serve(CHAT.failure(status)))]
    results, error = drain(chain, ["q"] * 7, concurrency=1)
    assert (len(results), type(error)) == (count, kind)


@pytest.mark.parametrize("concurrency", [1, 6])
def test_the_blocking_client_gives_a_result_for_each_prompt_that_it_read(serve, concurrency):
    server, numbers, indexes = serve(CHAT.failure(401)), itertools.count(), []
    with SyncLlmClient(CHAT.provider(server)) as client, pytest.raises(AuthenticationError):
        for result in client.generate_many((f"q{n}" for n in numbers), concurrency=concurrency):
            indexes.append(result.index)
    assert sorted(indexes) == list(range(next(numbers)))
    assert 3 <= len(indexes) == len(server.requests) <= concurrency + 2


def test_the_blocking_client_stops_in_a_list(serve):
    server = serve(CHAT.failure(402))
    with SyncLlmClient(CHAT.provider(server)) as client, pytest.raises(BillingError):
        list(client.generate_many(["q"] * 40, concurrency=1))
    assert len(server.requests) == 3
