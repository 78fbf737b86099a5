"""Many tenants on one assistant."""

import contextvars
import re
import threading

import anyio

from llmclient import Assistant, LlmClient, MemoryDirectory, Tenant, Timeouts, ToolContext
from tests.assistant.scripts import on_both_loops, reply_to, results
from tests.support.formats import CHAT
from tests.support.scripted import Call, says

CURRENT = contextvars.ContextVar("current")
IDS = [f"shop{n:03}" for n in range(200)]


def model(request):
    last = request.json["messages"][-1]
    if last["role"] == "tool":
        return says(CHAT, "Done.")(request)
    note = {"action": "add", "text": f"New for {last['content']}"}
    return says(CHAT, Call("a", "whose", {}), Call("b", "memory", note))(request)


@on_both_loops
async def test_200_tenants_at_once_never_see_each_others_context_or_memory(serve, tmp_path):
    everyone = threading.Barrier(len(IDS), timeout=100)

    def whose(context: ToolContext) -> str:
        everyone.wait()  # All 200 are in their threads at this moment.
        return f"{context.tenant.id} {context.deps} {CURRENT.get()}"

    memory, replies = MemoryDirectory(tmp_path), {}
    client = LlmClient(CHAT.provider(server := serve(model), name="vendor"), timeout=Timeouts(connect=60))
    assistant = Assistant(client, tools=[whose], memory=memory, tool_timeout=120)

    async def converse(id, stream):
        await memory.add(id, f"Old for {id}")
        CURRENT.set(id)
        tenant = Tenant(id, system=f"You are {id}.", credentials={"vendor": f"key-of-{id}"})
        replies[id] = await reply_to(assistant, id, stream, tenant=tenant, deps=id, background=id)

    async with anyio.create_task_group() as group:
        for n, id in enumerate(IDS):
            group.start_soon(converse, id, n % 2)

    for id in IDS:
        assert results(replies[id].messages)[0].text == f"{id} {id} {id}"
        assert [note.text for note in await memory.notes(id)] == [f"Old for {id}", f"New for {id}"]
    assert len(server.requests) == 400
    for request in server.requests:
        id = request.headers["authorization"].removeprefix("Bearer key-of-")
        assert set(re.findall(r"shop\d+", request.body.decode())) == {id}
        assert f"Old for {id}" in request.body.decode()
