"""Each vendor's recorded batch, replayed through the public interface.

The replies are given in their recorded order, for the recorded paths. Only a request's own id and a job's
label are rewritten, since the recordings have those of the client that made them.
"""

import itertools
import json
import re
from collections import deque

import pytest
from genai_prices import Usage, calc_price

from llmclient import Batch, LlmClient, provider
from tests.recorded.recordings import load
from tests.support.server import Reply

PROMPTS = ["What is 2 + 2? Just the number.", "Name the largest planet in our solar system. One word."]
JOBS = {
    "anthropic:claude-haiku-4-5": ("anthropic_claude-haiku-4-5_answers", "", "claude-haiku-4-5-20251001"),
    "gemini:gemini-2.5-flash": ("gemini_gemini-2_5-flash_answers", "", "gemini-2.5-flash"),
    "mistral:mistral-small-latest": ("mistral_mistral-small-latest_answers", "/v1", "mistral-small-latest"),
    "openai-responses:gpt-5-nano": ("openai_gpt-5-nano_answers", "/v1", "gpt-5-nano-2025-08-07"),
}


class Replay:
    def __init__(self, name):
        self.replies, self.ids, self.tag, self.deleted = {}, [], None, []
        for exchange in load("jobs/exchanges"):
            if f"batch_with_{name}" in exchange["source"]:
                key = exchange["method"], exchange["path"].partition("?")[0]
                self.replies.setdefault(key, deque()).append(exchange)
        self.deletion = next(
            e for e in load("jobs/exchanges") if e["method"] == "DELETE" and "openai" in e["host"]
        )

    def __call__(self, request):
        if request.method == "DELETE":
            self.deleted.append(request.path)
            return Reply(self.deletion["body"].encode())
        queue = self.replies[request.method, request.path.partition("?")[0]]
        exchange = queue.popleft() if len(queue) > 1 else queue[0]
        sent = request.body.decode()
        self.ids += re.findall(r'"custom_id":"(.*?)"', sent)
        self.tag = self.tag or next(iter(re.findall(r'"(?:llmclient|displayName)":"(.*?)"', sent)), None)
        if sent.startswith("{") and exchange["request"]:
            assert json.loads(sent).keys() - {"metadata"} == json.loads(exchange["request"]).keys()
        body = re.sub(r'("custom_id": ?")(\d)"', lambda m: f'{m[1]}{self.ids[int(m[2])]}"', exchange["body"])
        body = re.sub(r'("displayName": ?")\w+', rf"\g<1>{self.tag}", body)
        body = re.sub(r'"metadata": ?null', f'"metadata": {{"llmclient": "{self.tag}"}}', body)
        return Reply(body.encode(), exchange["status"])


def client_for(server, name, suffix):
    priced_as = name.replace("openai-responses", "openai")
    adapter = provider(name, base_url=server.url + suffix, api_key="test-key-0001")
    return LlmClient(adapter, prices={adapter.model: priced_as})


@pytest.mark.parametrize("name, waits", list(itertools.product(JOBS, [True, False])))
async def test_a_recorded_job(serve, name, waits):
    recording, suffix, served = JOBS[name]
    server = serve(replay := Replay(recording))
    async with client_for(server, name, suffix) as client:
        if waits:
            results = [result async for result in client.generate_many(PROMPTS, batch=Batch(poll=0.001))]
        else:
            job = client.open_batch((await client.submit_batch(PROMPTS)).id)
            results = [result async for result in job.results(poll=0.001)]
            assert (await job.status()).to_dict() == {"done": True, "total": 2, "answered": 2, "failed": 0}
    first, second = [result.response for result in sorted(results, key=lambda result: result.index)]
    assert ("4" in first.content, "Jupiter" in second.content, first.model) == (True, True, served)
    assert len(replay.deleted) == name.startswith(("openai", "mistral"))
    vendor, _, model = name.replace("-responses", "").replace("gemini:", "google:").partition(":")
    used = Usage(input_tokens=first.usage.input_tokens, output_tokens=first.usage.output_tokens)
    assert first.cost * 2 == calc_price(used, model, provider_id=vendor).total_price > 0


async def test_a_recorded_cancellation(serve):
    replay = Replay("anthropic_claude-haiku-4-5_cancels")
    [created] = replay.replies["POST", "/v1/messages/batches"]
    path = f"/v1/messages/batches/{json.loads(created['body'])['id']}"
    replay.replies["GET", path] = deque([{**created, "request": None}])
    server = serve(replay)
    async with client_for(server, "anthropic:claude-haiku-4-5", "") as client:
        assert not (await (await client.submit_batch(PROMPTS[:1])).cancel()).done
    assert server.requests[-1].path == f"{path}/cancel"
