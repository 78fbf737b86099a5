"""Answers from Ollama and llama.cpp, in every format that they speak."""

import httpx
import pytest

from llmclient import (
    AuthenticationError,
    BadRequestError,
    ContextLengthError,
    LlmClient,
    ModelNotFoundError,
    Ollama,
    ProviderError,
)
from tests.real.prompts import CAPITALS, LONG_ANSWER, TOO_LONG
from tests.real.servers import FORMATS, LlamaServer
from tests.support.calls import ask, codes
from tests.support.threaded import make_client

INSTRUCTED = [
    {"role": "system", "content": "Be polite."},
    *CAPITALS[:3],
    {"role": "developer", "content": "Use one sentence."},
    CAPITALS[3],
]


async def test_a_conversation_is_answered(real, engine, stream):
    async with make_client(real, engine=engine, retries=0) as client:
        response = await ask(client, CAPITALS, stream)
    assert "Paris" in response.content
    assert (response.model, response.finish_reason, response.notes) == ("smol", "stop", ())
    assert response.usage.input_tokens > 40
    assert 0 < response.usage.output_tokens < 60


async def test_the_token_limit_is_obeyed_and_reported(real, stream):
    async with LlmClient(real, retries=0) as client:
        response = await ask(client, LONG_ANSWER, stream, max_tokens=5)
    assert (response.usage.output_tokens, response.finish_reason) == (5, "length")


async def test_a_stop_sequence_ends_the_answer(real, stream):
    async with LlmClient(real, retries=0) as client:
        response = await ask(client, CAPITALS, stream, stop="Paris")
    assert (response.content.strip(), response.finish_reason) == ("The capital of France is", "stop")


async def test_check_passes(real):
    async with LlmClient(real) as client:
        assert [(row.ok, row.error) for row in await client.check()] == [(True, None)]


@pytest.mark.parametrize("adapter", FORMATS["llama"])
@pytest.mark.parametrize(("late_system", "note"), [(None, "system_as_user"), ("hoist", "system_hoisted")])
async def test_several_system_messages_pass_a_strict_template(llama, adapter, late_system, note, stream):
    async with LlmClient(llama.provider(adapter, late_system=late_system), retries=0) as client:
        response = await ask(client, INSTRUCTED, stream)
    assert "Paris" in response.content
    assert codes(response) == ["system_merged", note]


@pytest.mark.parametrize("adapter", FORMATS["llama"][:2])
async def test_the_strict_template_does_refuse_a_late_system_message(llama, adapter, stream):
    async with LlmClient(llama.provider(adapter, late_system="native")) as client:
        with pytest.raises(BadRequestError, match="System message must be at the beginning") as caught:
            await ask(client, INSTRUCTED, stream)
    assert len(caught.value.attempts) == 1


def test_every_instruction_reaches_ollamas_model_in_order(ollama):
    [sent] = LlmClient(ollama.provider(Ollama)).preview(INSTRUCTED)
    body = {**sent.body, "_debug_render_only": True}
    prompt = httpx.post(sent.url, json=body, timeout=120, trust_env=False).json()["_debug_info"]
    places = [prompt["rendered_template"].index(message["content"]) for message in INSTRUCTED]
    assert places == sorted(places)


@pytest.mark.parametrize("adapter", FORMATS["llama"])
async def test_llama_refuses_an_over_long_prompt(llama, adapter, stream):
    async with LlmClient(llama.provider(adapter)) as client:
        with pytest.raises(ContextLengthError):
            await ask(client, TOO_LONG, stream)


async def test_ollama_neither_cuts_a_long_message_nor_drops_old_turns(ollama, stream):
    async with LlmClient(ollama.provider(Ollama, num_ctx=256)) as client:
        for prompt in (TOO_LONG, CAPITALS[1:3] * 30 + CAPITALS[3:]):
            with pytest.raises(ContextLengthError):
                await ask(client, prompt, stream)


@pytest.mark.parametrize("adapter", [adapter for adapter in FORMATS["ollama"] if adapter is not Ollama])
async def test_a_prompt_that_ollama_cut_is_an_error(ollama, adapter, stream):
    async with LlmClient(ollama.provider(adapter, "smol-small"), defaults={"max_tokens": 5}) as client:
        for prompt in ("The tide is high. " * 100, CAPITALS[1:3] * 30 + CAPITALS[3:]):
            with pytest.raises(ProviderError, match="the server cut the prompt") as caught:
                await ask(client, prompt, stream)
            assert isinstance(caught.value.attempts[0].error, ContextLengthError)
        assert (await ask(client, "The tide is high. " * 35, stream)).usage.input_tokens > 175


@pytest.mark.parametrize("adapter", FORMATS["ollama"])
async def test_an_unknown_model_is_named(ollama, adapter, stream):
    async with LlmClient(ollama.provider(adapter, "absent")) as client:
        with pytest.raises(ModelNotFoundError, match="absent"):
            await ask(client, stream=stream)


async def test_only_the_right_key_is_taken(gguf):
    with LlamaServer(gguf, "--api-key", "right-key-0001") as server:
        for adapter in FORMATS["llama"]:
            chain = [server.provider(adapter, api_key=key) for key in ("wrong-key-0001", "right-key-0001")]
            async with LlmClient(chain) as client:
                response = await client.generate(CAPITALS)
            assert [type(attempt.error) for attempt in response.attempts] == [AuthenticationError, type(None)]
