"""Servers that die, between calls and in mid-stream."""

import pytest

from llmclient import LlmClient, OpenAIChat, StreamInterruptedError, UnavailableError
from tests.real.prompts import CAPITALS, LONG_ANSWER
from tests.real.servers import FORMATS, LlamaServer, OllamaServer
from tests.support.calls import ask
from tests.support.threaded import make_client


async def interrupt(client, kill):
    """Kill at the first text of a long answer, and check that the error keeps all that was given."""
    given = []
    with pytest.raises(StreamInterruptedError) as caught:
        async with client.generate_stream(LONG_ANSWER, max_tokens=1000) as stream:
            async for text in stream.iter_text():
                if not given:
                    kill()
                given.append(text)
    assert caught.value.partial.content == "".join(given) != ""
    return caught.value


async def test_a_killed_server_interrupts_its_stream_and_then_the_backup_answers(
    route, doomed, ollama, llama, engine
):
    backup = (llama if route[0] == "ollama" else ollama).provider(OpenAIChat)
    async with make_client([doomed.provider(route[1]), backup], engine=engine) as client:
        error = await interrupt(client, doomed.kill)
        assert (error.provider, type(error.__cause__)) == (doomed.name, UnavailableError)
        for stream in (False, True):
            response = await ask(client, CAPITALS, stream)
            assert "Paris" in response.content
            assert [attempt.provider for attempt in response.attempts] == [doomed.name, backup.name]
            assert isinstance(response.attempts[0].error, UnavailableError)


@pytest.mark.parametrize("adapter", FORMATS["ollama"])
async def test_a_killed_runner_is_no_whole_answer(ollama, adapter):
    """Ollama ends the body cleanly, and under `/v1` it sends no error either."""
    with OllamaServer() as server:
        async with LlmClient(server.provider(adapter)) as client:
            await interrupt(client, server.kill_runners)


async def test_the_backup_can_restart_an_interrupted_answer(gguf, ollama):
    with LlamaServer(gguf) as server:
        chain = [server.provider(OpenAIChat, defaults={"temperature": 0}), ollama.provider(OpenAIChat)]
        async with (
            LlmClient(chain) as client,
            client.generate_stream(LONG_ANSWER, on_interrupt="restart") as stream,
        ):
            server.kill()
            kinds = [event.type async for event in stream]
    assert (kinds[0], kinds.count("restart"), stream.response.provider) == ("text", 1, "ollama")
