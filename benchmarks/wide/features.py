"""One function for each feature. It sets the stage, untimed, and gives the call to time and its right result.

Its docstring names the usual size, which `stage.scale` multiplies.
"""

import json
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio
import httpx

import llmclient
from llmclient import Budget, ChatMessage, Limits, Media, MemoryState, Pool, Tenant, Text, ToolResult

from .. import content
from ..manifest import Manifest
from ..workloads import Reply
from .stage import Interface, Job, Stage

Setup = Callable[[Stage], Awaitable[Job]]


@dataclass(frozen=True)
class Feature:
    setup: Setup
    runs_on: Callable[[Interface], bool]
    power: int  # The bytes that must be handled grow as the size to this power.


FEATURES: dict[str, Feature] = {}


def feature(
    runs_on: Callable[[Interface], bool] = lambda _: True, power: int = 1
) -> Callable[[Setup], Setup]:
    def register(setup: Setup) -> Setup:
        FEATURES[setup.__name__] = Feature(setup, runs_on, power)
        return setup

    return register


def _is_async(interface: Interface) -> bool:
    return not interface.blocking


def _asking(client: Any, prompt: Any, answer: str, **options: Any) -> Job:
    async def call() -> str:
        return (await client.generate(prompt, **options)).content

    return Job(call, answer)


def _repeating(stage: Stage, client: Any, streamed: bool = False, options: Callable[[], Any] = dict) -> Job:
    """Ten short calls, one after another, each with options of its own."""
    calls = [(stage.text(20), options()) for _ in range(10 * stage.scale)]

    async def call() -> list[str]:
        return [(await client.generate(prompt, **chosen)).content for prompt, chosen in calls]

    return Job(call, [stage.answer(streamed=streamed)] * len(calls))


def _streaming(stage: Stage, kind: str, field: str, **options: Any) -> Callable[[], Awaitable[list[Any]]]:
    client, prompt = stage.client(), stage.text(20)

    async def call() -> list[Any]:
        async with client.generate_stream(prompt, **options) as stream:
            return [getattr(event, field) async for event in stream if event.type == kind]

    return call


def _then(call: Callable[[], Awaitable[Any]], finish: Callable[[Any], Any]) -> Callable[[], Awaitable[Any]]:
    async def both() -> Any:
        return finish(await call())

    return both


def write_note(text: str) -> str:
    """Save a note.

    Args:
        text: What it says.
    """
    return text


def _manifest(stage: Stage, crates: int) -> tuple[dict[str, Any], Reply]:
    rows = [
        {
            "number": number,
            "label": stage.text(15),
            "weight_kg": round(stage.pick.uniform(0, 900), 2),
            "fragile": stage.pick.random() < 0.3,
            "tags": stage.tokens(3),
        }
        for number in range(crates)
    ]
    value = {"vessel": stage.text(2), "crates": rows}
    return value, Reply(content.cut(json.dumps(value, ensure_ascii=False), 8))


async def _tool_history(stage: Stage, steps: int) -> list[ChatMessage]:
    """Signed by this endpoint. Only real calls can make that, so each step is one."""
    client, history = stage.client(), [ChatMessage("user", stage.text(20))]
    stage.say(
        *(Reply([], ("write_note", {"text": stage.text(10)}), n, stage.tokens(40)) for n in range(steps))
    )
    for _ in range(steps):
        response = await client.generate(history, tools=[write_note], reasoning="low")
        results = [ToolResult(call.id, stage.text(60)) for call in response.tool_calls]
        history += [response.message, ChatMessage("tool", results)]
    return history


@feature()
async def calls(stage: Stage) -> Job:
    """10 short calls."""
    return _repeating(stage, stage.client())


@feature()
async def long_text(stage: Stage) -> Job:
    """A prompt and an answer of 5,000 words each."""
    return _asking(stage.client(), stage.text(5000 * stage.scale), stage.answer(5000 * stage.scale))


@feature()
async def history(stage: Stage) -> Job:
    """A history of 200 turns."""
    return _asking(stage.client(), stage.conversation(100 * stage.scale), stage.answer())


@feature()
async def late_system(stage: Stage) -> Job:
    """200 turns, of which each fourth is a system message."""
    turns = stage.conversation(100 * stage.scale)
    turns[3::4] = [{**turn, "role": "system"} for turn in turns[3::4]]
    return _asking(stage.client(), turns, stage.answer(), cache=True)


@feature()
async def stream(stage: Stage) -> Job:
    """A stream of 500 tokens."""
    return Job(
        _then(_streaming(stage, "text", "text"), "".join), stage.answer(500 * stage.scale, streamed=True)
    )


@feature()
async def stops(stage: Stage) -> Job:
    """The same, with 8 stop sequences, which is more than some formats take."""
    call = _streaming(stage, "text", "text", stop=[f" END{n}" for n in range(8)])
    return Job(_then(call, "".join), stage.answer(500 * stage.scale, streamed=True))


@feature()
async def partial(stage: Stage) -> Job:
    """200 tokens, with `stream.partial` read at every event."""
    client, prompt = stage.client(), stage.text(20)

    async def call() -> str:
        async with client.generate_stream(prompt) as stream:
            async for _ in stream:
                so_far = stream.partial.content
        return so_far

    return Job(call, stage.answer(200 * stage.scale, streamed=True))


@feature(_is_async)
async def to_sse(stage: Stage) -> Job:
    """500 tokens through `to_sse`."""
    client, prompt = stage.client(), stage.text(20)
    stage.answer(500 * stage.scale, streamed=True)

    async def call() -> bool:
        body = b"".join([chunk async for chunk in llmclient.to_sse(client.generate_stream(prompt))])
        return b"done" in body[-200:] and len(body) > 500 * stage.scale

    return Job(call, True)


@feature()
async def reasoning(stage: Stage) -> Job:
    """500 tokens of signed reasoning, streamed."""
    stage.say(reply := Reply(stage.tokens(30), thoughts=stage.tokens(500 * stage.scale)), streamed=True)
    return Job(_then(_streaming(stage, "reasoning", "text", reasoning="low"), "".join), reply.reasoning)


@feature()
async def tools(stage: Stage) -> Job:
    """20 tools, given as dicts."""
    client, prompt, arguments = stage.client(), stage.text(20), {"field_0": stage.text(3)}

    def declare(number: int) -> dict[str, Any]:
        fields = {f"field_{n}": {"type": "string", "description": stage.text(8)} for n in range(4)}
        schema = {"type": "object", "properties": fields, "required": ["field_0"]}
        function = {"name": f"tool_{number}", "description": stage.text(20), "parameters": schema}
        return {"type": "function", "function": function}

    offered = [declare(number) for number in range(20 * stage.scale)]
    stage.say(Reply([], ("tool_0", arguments)))
    return Job(
        _then(lambda: client.generate(prompt, tools=offered), lambda r: r.tool_calls[0].arguments), arguments
    )


@feature()
async def tool_arguments(stage: Stage) -> Job:
    """A call whose arguments of 500 words come in fragments."""
    stage.say(Reply([], ("write_note", arguments := {"text": stage.text(500 * stage.scale)})), streamed=True)
    call = _streaming(stage, "tool_call", "call", tools=[write_note])
    return Job(_then(call, lambda calls: calls[0].arguments), arguments)


@feature()
async def tool_history(stage: Stage) -> Job:
    """A history of 20 tool steps with signed reasoning."""
    turns = await _tool_history(stage, 20 * stage.scale)
    return _asking(stage.client(), turns, stage.answer(), tools=[write_note], reasoning="low")


@feature()
async def moved_history(stage: Stage) -> Job:
    """The same, sent to another model."""
    turns, client = (
        await _tool_history(stage, 20 * stage.scale),
        stage.client(stage.provider(model="another")),
    )
    return _asking(client, turns, stage.answer(), tools=[write_note])


@feature()
async def dump_and_load(stage: Stage) -> Job:
    """The same, dumped and loaded."""
    turns = await _tool_history(stage, 20 * stage.scale)

    async def call() -> list[ChatMessage]:
        return llmclient.load_messages(llmclient.dump_messages(turns))

    return Job(call, turns)


@feature()
async def typed(stage: Stage) -> Job:
    """Typed output of 20 records."""
    (value, reply), client = _manifest(stage, 20 * stage.scale), stage.client()
    stage.say(reply)
    return Job(
        _then(lambda: client.generate("List.", output=Manifest), lambda r: r.output), Manifest(**value)
    )


@feature()
async def json_schema(stage: Stage) -> Job:
    """The same, against a JSON schema."""
    (value, reply), client = _manifest(stage, 20 * stage.scale), stage.client()
    stage.say(reply)
    schema = Manifest.model_json_schema()
    return Job(_then(lambda: client.generate("List.", output=schema), lambda r: r.output), value)


@feature()
async def partial_values(stage: Stage) -> Job:
    """The same, streamed with partial values."""
    value, reply = _manifest(stage, 20 * stage.scale)
    stage.say(reply, streamed=True)
    return Job(
        _then(_streaming(stage, "partial", "value", output=Manifest), lambda values: values[-1]), value
    )


@feature()
async def media(stage: Stage) -> Job:
    """An image of 300 kB, from bytes."""
    client, png, question = stage.client(), stage.png(300_000 * stage.scale), Text(stage.text(20))

    async def call() -> str:
        return (
            await client.generate([ChatMessage("user", [question, Media.from_bytes(png, "image/png")])])
        ).content

    return Job(call, stage.answer())


@feature()
async def preview(stage: Stage) -> Job:
    """A preview of 200 turns."""
    client, turns = stage.client(), stage.conversation(100 * stage.scale)

    async def call() -> object:
        return client.preview(turns)[0].error

    return Job(call, None)


@feature()
async def cost(stage: Stage) -> Job:
    """10 calls whose cost is read."""
    client = stage.client(prices={"primary": llmclient.Price(input=3, output=15)})
    stage.answer()

    async def call() -> bool:
        return all([(await client.generate("Hello.")).cost for _ in range(10 * stage.scale)])

    return Job(call, True)


@feature()
async def fallback(stage: Stage) -> Job:
    """10 calls that each fall back."""
    return _repeating(
        stage, stage.client(stage.provider("missing", "/missing"), stage.provider(), breaker=None)
    )


@feature()
async def pool(stage: Stage) -> Job:
    """10 calls to a pool of four."""
    return _repeating(stage, stage.client(Pool([stage.provider(f"member-{n}") for n in range(4)])))


@feature()
async def hedging(stage: Stage) -> Job:
    """10 hedged calls, which stream on the wire and are answered in time."""
    client = stage.client(stage.provider(), stage.provider("backup", "/backup"), defaults={"hedge_after": 30})
    return _repeating(stage, client, streamed=True)


@feature()
async def tenants(stage: Stage) -> Job:
    """10 calls, each for another tenant with a key, limits and a budget."""

    def options() -> dict[str, Any]:
        id = f"t{stage.pick.getrandbits(48):x}"
        limits, budget = Limits(concurrency=4, requests_per_minute=10**6), Budget(tokens=10**12, per="day")
        keys = {"primary": f"key-of-{id}"}
        return {"tenant": Tenant(id, credentials=keys, system=stage.text(30), limits=limits, budget=budget)}

    return _repeating(stage, stage.client(state=MemoryState()), options=options)


@feature()
async def telemetry(stage: Stage) -> Job:
    """10 calls with spans, metrics and captured text, and no exporter."""
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider

    providers = {
        "tracer_provider": TracerProvider(),
        "meter_provider": MeterProvider([InMemoryMetricReader()]),
    }
    return _repeating(stage, stage.client(telemetry=llmclient.Telemetry(**providers, capture_content=True)))


@feature(_is_async)
async def limits(stage: Stage) -> Job:
    """20 calls at once, which queue for 4 places and count tokens."""
    client = stage.client(stage.provider(limits=Limits(concurrency=4, tokens_per_minute=10**12)))
    prompts = [stage.text(20) for _ in range(20 * stage.scale)]

    async def call() -> list[str]:
        answers = []

        async def ask(prompt: str) -> None:
            answers.append((await client.generate(prompt)).content)

        async with anyio.create_task_group() as group:
            for prompt in prompts:
                group.start_soon(ask, prompt)
        return answers

    return Job(call, [stage.answer()] * len(prompts))


@feature()
async def bulk(stage: Stage) -> Job:
    """20 prompts through `generate_many`."""
    client, prompts = stage.client(), [stage.text(20) for _ in range(20 * stage.scale)]

    async def call() -> list[str]:
        async with client.generate_many(iter(prompts)) as results:
            return [result.response.content async for result in results]

    return Job(call, [stage.answer()] * len(prompts))


@feature(lambda interface: interface.wire not in ("anthropic", "bedrock"))
async def embeddings(stage: Stage) -> Job:
    """30 embeddings of 1,536 numbers."""
    client, texts = stage.client(), [f"{content.DOCUMENT} {stage.text(40)}" for _ in range(30 * stage.scale)]
    stage.answer()
    call = _then(lambda: client.embed(texts), lambda result: [*map(len, result.vectors)])
    return Job(call, [content.DIMENSIONS] * len(texts))


@feature(_is_async)
async def assistant(stage: Stage) -> Job:
    """A streamed reply of two steps, after 200 turns that are trimmed."""
    turns, answer = stage.conversation(100 * stage.scale), Reply(stage.tokens(30))
    helper = llmclient.Assistant(stage.client(), tools=[write_note], max_context_tokens=8000 * stage.scale)
    stage.say(Reply([], ("write_note", {"text": stage.text(10)})), answer, streamed=True)

    async def call() -> str:
        async with helper.reply_stream(turns, background="A regular customer.") as stream:
            return "".join([text async for text in stream.iter_text()])

    return Job(call, answer.text)


@feature(_is_async, power=2)
async def tool_loop(stage: Stage) -> Job:
    """A reply of 4 steps with signed reasoning, each of which sends all before it."""
    steps, answer = 4 * stage.scale, Reply(stage.tokens(30))
    notes = [("write_note", {"text": stage.text(30)}) for _ in range(steps - 1)]
    stage.say(*(Reply([], note, n, stage.tokens(40)) for n, note in enumerate(notes)), answer)
    helper = llmclient.Assistant(stage.client(), tools=[write_note], max_steps=steps)
    return Job(_then(lambda: helper.reply("Take notes.", reasoning="low"), lambda r: r.content), answer.text)


class _Redact:
    def before(self, call: llmclient.Call) -> llmclient.Call:
        return call.map_text(str.strip)

    def event(self, call: llmclient.Call, event: object) -> None: ...

    def after(self, call: llmclient.Call, response: llmclient.Response[Any]) -> llmclient.Response[Any]:
        return response.map_text(str)


def _folder(stage: Stage) -> str:
    return stage.cleanup.enter_context(tempfile.TemporaryDirectory())


def _text_of_stream(client: Any, prompt: Any, **options: Any) -> Callable[[], Awaitable[str]]:
    async def call() -> str:
        async with client.generate_stream(prompt, **options) as stream:
            return "".join([event.text async for event in stream if event.type == "text"])

    return call


@feature()
async def hooks(stage: Stage) -> Job:
    """A hook on 200 turns, and on each of 500 tokens."""
    call = _text_of_stream(stage.client(hooks=[_Redact()]), stage.conversation(100 * stage.scale))
    return Job(call, stage.answer(500 * stage.scale, streamed=True))


@feature()
async def cache_hit(stage: Stage) -> Job:
    """A stored answer of 500 tokens, to 200 turns."""
    client = stage.client(response_cache=llmclient.ResponseCache(_folder(stage)))
    return _asking(client, stage.conversation(100 * stage.scale), stage.answer(500 * stage.scale))


@feature()
async def cache_miss(stage: Stage) -> Job:
    """A stream of 500 tokens that is stored."""
    client = stage.client(response_cache=llmclient.ResponseCache(_folder(stage)))
    call = _text_of_stream(client, stage.text(20), response_cache="refresh")
    return Job(call, stage.answer(500 * stage.scale, streamed=True))


@feature()
async def as_json(stage: Stage) -> Job:
    """A response of 2,000 tokens, to JSON and back."""
    answer = stage.answer(2000 * stage.scale)
    response = await stage.client().generate(stage.text(20))

    async def call() -> str:
        return llmclient.Response.from_dict(json.loads(json.dumps(response.to_dict()))).content

    return Job(call, answer)


@feature()
async def documents(stage: Stage) -> Job:
    """A streamed answer of 300 tokens from 20 documents of 500 words."""
    parts = [llmclient.Document(stage.text(500), title=str(number)) for number in range(20 * stage.scale)]
    call = _text_of_stream(stage.client(), [ChatMessage("user", [*parts, "Well?"])])
    return Job(call, stage.answer(300, streamed=True))


@feature()
async def journal(stage: Stage) -> Job:
    """A live bulk job of 50 prompts, with a journal."""
    client, prompts = stage.client(), [stage.text(20) for _ in range(50 * stage.scale)]

    async def call() -> list[str]:
        async with client.generate_many(prompts, journal=f"{_folder(stage)}/job.db") as results:
            return [result.response.content async for result in results]

    return Job(call, [stage.answer()] * len(prompts))


@feature(lambda interface: _is_async(interface) and not interface.trio)
async def gateway(stage: Stage) -> Job:
    """The gateway in process: 200 turns in, and 500 tokens streamed out in Anthropic's format."""
    http = httpx.AsyncClient(transport=llmclient.GatewayTransport(stage.client()))
    turns = stage.conversation(100 * stage.scale)
    body = {"model": "default", "max_tokens": 1000, "stream": True, "messages": turns}

    async def call() -> bool:
        return b"message_stop" in (await http.post("http://gateway/v1/messages", json=body)).content

    stage.answer(500 * stage.scale, streamed=True)
    return Job(call, True)
