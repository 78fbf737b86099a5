"""The `local:` provider, with a real model in this process."""

import json
import time
from pathlib import Path

import anyio
import pytest
import trio

from llmclient import (
    BadRequestError,
    ConfigurationError,
    ContextLengthError,
    LlmClient,
    UnavailableError,
    provider,
)
from tests.real.prompts import CAPITALS, LONG_ANSWER, TOO_LONG, Capital
from tests.real.servers import MODEL, model_folder
from tests.support.calls import ask

ANSWER = "The capital of France is Paris."

pytestmark = pytest.mark.needs_model


def local(model=MODEL, **options):
    return LlmClient(provider(f"local:{model}", **options), defaults={"temperature": 0, "max_tokens": 60})


async def test_a_conversation_is_answered(stream):
    response = await ask(local(), CAPITALS, stream)
    assert (response.content, response.finish_reason, response.notes) == (ANSWER, "stop", ())
    assert (response.provider, response.model) == ("local", MODEL)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (56, 8)


def test_it_runs_on_trio():
    assert trio.run(ask, local(), CAPITALS, True).content == ANSWER


async def test_typed_output_has_no_padding(stream):
    response = await ask(local(), CAPITALS, stream, output=Capital, output_retries=0)
    assert response.content == json.dumps(response.output.model_dump())


@pytest.mark.parametrize(
    ("stop", "text"), [("Paris", "The capital of France is "), ("of Fra", "The capital "), (".!", ANSWER)]
)
async def test_a_stop_sequence_ends_the_answer(stop, text):
    response = await ask(local(), CAPITALS, True, stop=stop)
    assert (response.content, response.finish_reason) == (text, "stop")


async def test_extra_body_reaches_the_runner():
    with pytest.raises(BadRequestError, match="top_kk"):
        await local(extra_body={"top_kk": 1}).generate(CAPITALS)
    assert (await local(extra_body={"top_k": 1}).generate(CAPITALS, temperature=2)).content == ANSWER


async def test_an_over_long_prompt_is_refused(stream):
    with pytest.raises(ContextLengthError):
        await ask(local(), TOO_LONG, stream)


async def test_leaving_a_stream_stops_the_generation():
    async with local().generate_stream(LONG_ANSWER, max_tokens=4000) as stream:
        await anext(stream)
    assert stream.partial.content
    with anyio.fail_after(8):  # Far less than the story would take.
        while True:
            before = time.process_time()
            await anyio.sleep(0.5)
            if time.process_time() - before < 0.05:
                break


async def test_the_event_loop_stays_free_during_generation():
    turns = []

    async def tick():
        while True:
            await anyio.sleep(0.001)
            turns.append(None)

    await local().generate("Hi", max_tokens=1)  # Loading does hold the interpreter.
    async with anyio.create_task_group() as group:
        group.start_soon(tick)
        response = await local().generate(LONG_ANSWER, max_tokens=20)
        group.cancel_scope.cancel()
    assert (response.usage.output_tokens, response.finish_reason) == (20, "length")
    # Work that held the loop would leave it about one turn for each token.
    assert len(turns) > 3 * 20


async def test_a_folder_is_a_model_and_can_be_quantized():
    assert "Paris" in (await local(model_folder(), quantize="Q8_0").generate(CAPITALS)).content


async def test_a_folder_that_lacks_a_file_says_which(tmp_path):
    with pytest.raises(ConfigurationError, match=r"config\.json"):
        await local(tmp_path).generate("Hi")
    (tmp_path / "config.json").symlink_to(Path(model_folder(), "config.json"))
    with pytest.raises(UnavailableError, match=r"tokenizer\.json") as caught:
        await local(tmp_path).generate("Hi")
    assert "\n" not in str(caught.value)
