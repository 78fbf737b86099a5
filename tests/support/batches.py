"""A scripted vendor with the batch APIs of OpenAI, Anthropic, Gemini and Mistral: `Server(Vendor())`.

`decide` is given each `Item`, live or batched. It returns the answer's text, a `Reply`, or `NO_LINE`. By
default the answer is the prompt in capitals. Results come in reverse order, so matching by position fails.
"""

import json
import re
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from llmclient import provider
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, RESPONSES
from tests.support.server import Received, Reply, json_reply

NO_LINE = object()
KINDS = ["openai", "openai-responses", "anthropic", "gemini", "mistral"]
_WIRES = {"/v1/messages": ANTHROPIC, "/chat/completions": CHAT, "/responses": RESPONSES, "/models/": GEMINI}
_GRPC = {400: 3, 429: 8, 500: 13, 503: 14}


def adapter(kind, server, model="test-model", **options):
    suffix = "" if kind in ("anthropic", "gemini") else "/v1"
    return provider(
        f"{kind}:{model}", base_url=server.url + suffix, **{"api_key": "test-key-0001", **options}
    )


@dataclass
class Item:
    id: str | None  # None for a live call.
    path: str
    body: dict

    @property
    def wire(self):
        return next(wire for path, wire in _WIRES.items() if path in self.path)

    @property
    def request(self):
        return Received("POST", self.path, {}, json.dumps(self.body).encode(), 0)

    @property
    def text(self):
        """That of the last turn."""
        last = (self.body.get("messages") or self.body.get("input") or self.body["contents"])[-1]
        content = last.get("content") or last["parts"]
        return content if isinstance(content, str) else content[-1]["text"]


@dataclass
class Job:
    id: str
    kind: str
    items: list
    tag: str | None = None
    file: str | None = None
    state: str = "running"  # Or "completed", "cancelled", "expired" or "failed".
    errors: list = field(default_factory=list)
    created: float = field(default_factory=time.time)
    lines: list | None = None
    answered: int = 0


class Vendor:
    """While `is_paused`, jobs keep running. One that is stopped early answers its first `partly` items."""

    is_paused = False
    partly = 0

    def __init__(self, decide=lambda item: item.text.upper()):
        self.decide = decide
        self.jobs, self.files, self.live = {}, {}, []
        self.on_create = lambda job, reply: reply
        self._lock, self._count = threading.RLock(), 0

    @property
    def submitted(self):
        """The prompts of each job."""
        return [[item.text for item in job.items] for job in list(self.jobs.values())]

    @staticmethod
    def serves(request):
        return re.search(r"/batch|/files|:batchGenerate", request.path) is not None

    def __call__(self, request):
        with self._lock:
            if not self.serves(request):
                self.live.append(item := Item(None, request.path, request.json))
                return self._reply(item)
            path = request.path.partition("?")[0]
            if "/files" in path:
                return self._files(request, path.partition("/files")[2].strip("/").split("/"))
            kind = next(
                kind
                for mark, kind in [
                    ("/messages/", "anthropic"),
                    ("/v1beta", "gemini"),
                    ("/jobs", "mistral"),
                    ("", "openai"),
                ]
                if mark in path
            )
            if found := re.search(r"job\d+", path):
                return self._job(self.jobs.get(found[0]), path)
            if request.method == "POST":
                return self._create(kind, request)
            jobs = [self._describe(job) for job in reversed(self.jobs.values())]
            return json_reply({"operations" if kind == "gemini" else "data": jobs})

    def end(self, job, state):
        job.state, job.lines = state, []
        for item in job.items if state == "completed" else job.items[: self.partly]:
            if (reply := self._reply(item)) is not NO_LINE:
                job.lines.insert(0, _line(job.kind, item, reply))
                job.answered += reply.status == 200
        if job.kind == "anthropic" and state != "completed":
            unanswered = {"type": "expired" if state == "expired" else "canceled"}
            job.lines += [{"custom_id": item.id, "result": unanswered} for item in job.items[self.partly :]]

    def _reply(self, item):
        reply = self.decide(item)
        return json_reply(item.wire.whole(reply)) if isinstance(reply, str) else reply

    def _new_id(self, kind):
        self._count += 1
        return f"{kind}{self._count}"

    def _files(self, request, parts):
        if request.method == "POST":
            name, data = re.search(rb'(?s)filename="(.+?)".*?\r\n\r\n(.*?)\r\n--', request.body).groups()
            self.files[id := self._new_id("file")] = name.decode(), data
            return json_reply({"id": id})
        if request.method == "DELETE":
            return json_reply({"deleted": True}) if self.files.pop(parts[0], None) else CHAT.failure(404)
        if parts == [""]:
            return json_reply(
                {"data": [{"id": id, "filename": name} for id, (name, _) in self.files.items()]}
            )
        which, _, id = parts[0].partition("-")
        lines = self.jobs[id].lines
        return _lines(
            [line for line in lines if (line["response"]["status_code"] == 200) == (which == "out")]
        )

    def _create(self, kind, request):
        body = request.json
        job = Job(self._new_id("job"), kind, [], (body.get("metadata") or {}).get("llmclient"))
        if kind == "openai":
            job.file = body["input_file_id"]
            lines = map(json.loads, self.files[job.file][1].splitlines())
            job.items = [Item(line["custom_id"], line["url"], line["body"]) for line in lines]
            assert {item.path for item in job.items} == {body["endpoint"]}
        elif kind == "gemini":
            path = request.path.replace(":batchG", ":g")
            job.tag, requests = (
                body["batch"]["displayName"],
                body["batch"]["inputConfig"]["requests"]["requests"],
            )
            job.items = [Item(one["metadata"]["custom_id"], path, one["request"]) for one in requests]
        elif kind == "mistral":
            job.items = [Item(one["custom_id"], body["endpoint"], one["body"]) for one in body["requests"]]
        else:
            job.items = [Item(one["custom_id"], "/v1/messages", one["params"]) for one in body["requests"]]
            assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", item.id) for item in job.items)
        self.jobs[job.id] = job
        return self.on_create(job, json_reply(self._describe(job, is_new=True)))

    def _job(self, job, path):
        if job is None:
            return CHAT.failure(404, "No such batch.")
        if path.endswith("cancel") and job.state == "running":
            self.end(job, "cancelled")
        return _lines(job.lines) if path.endswith("/results") else json_reply(self._describe(job))

    def _describe(self, job, is_new=False):
        if job.state == "running" and not (self.is_paused or is_new):
            self.end(job, "completed")
        total, has_ended = len(job.items), job.state != "running"
        failed = total - job.answered if has_ended else 0
        files = {name: f"{name}-{job.id}" if job.lines else None for name in ("out", "err")}
        if job.kind == "anthropic":
            return {
                "id": job.id,
                "processing_status": "ended" if has_ended else "in_progress",
                "request_counts": {
                    "processing": 0 if has_ended else total,
                    "succeeded": job.answered,
                    "errored": failed,
                },
                "created_at": datetime.fromtimestamp(job.created, UTC).isoformat(),
            }
        if job.kind == "gemini":
            state = f"BATCH_STATE_{job.state.replace('completed', 'succeeded').upper()}"
            counts = {"requestCount": str(total), "successfulRequestCount": str(job.answered)}
            output = {"output": {"inlinedResponses": {"inlinedResponses": job.lines}}} if job.lines else {}
            about = {"state": state, "displayName": job.tag, "batchStats": counts, **output}
            return {"name": f"batches/{job.id}", "metadata": about, "done": has_ended}
        common = {"id": job.id, "metadata": job.tag and {"llmclient": job.tag}}
        if job.kind == "mistral":
            state = {"completed": "SUCCESS", "expired": "TIMEOUT_EXCEEDED"}.get(job.state, job.state.upper())
            counts = {"total_requests": total, "succeeded_requests": job.answered, "failed_requests": failed}
            return {
                **common,
                **counts,
                "status": state,
                "output_file": files["out"],
                "error_file": files["err"],
            }
        return {
            **common,
            "status": job.state.replace("running", "in_progress"),
            "input_file_id": job.file,
            "output_file_id": files["out"],
            "error_file_id": files["err"],
            "errors": {"data": job.errors},
            "request_counts": {"total": total, "completed": job.answered, "failed": failed},
        }


def _line(kind, item, reply):
    body, is_good = json.loads(reply.body), reply.status == 200
    if kind == "anthropic":
        result = {"type": "succeeded", "message": body} if is_good else {"type": "errored", "error": body}
        return {"custom_id": item.id, "result": result}
    if kind == "gemini":
        result = (
            {"response": body}
            if is_good
            else {"error": {"code": _GRPC[reply.status], "message": body["error"]["message"]}}
        )
        return {"metadata": {"custom_id": item.id}, **result}
    response = {"status_code": reply.status, "request_id": f"req-{item.id}", "body": body}
    return {"custom_id": item.id, "response": response, "error": None}


def _lines(lines):
    return Reply("".join(json.dumps(line) + "\n" for line in lines).encode())
