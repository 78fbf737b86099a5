"""Sending media through a vendor's files API, where it is too large for a request.

A file's id is put only into the request to the account that holds it. The caller's messages keep the bytes,
so a fallback, a stored history or another tenant never meets the id.
"""

import hashlib
import math
import mimetypes
import os
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

import anyio.to_thread
from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.calls.lookup import Lookup
from llmclient.chain.call import CallContext
from llmclient.chain.exchange import Exchange
from llmclient.chain.operation import PreparedRequest
from llmclient.chain.run import Run
from llmclient.core.messages import (
    ChatMessage,
    Media,
    UploadedMedia,
    map_media,
    sniff,
)
from llmclient.core.response import Usage
from llmclient.errors import BadRequestError, LlmError, ProviderTimeoutError
from llmclient.providers.decoder import BodyDecoder, malformed, read_json
from llmclient.providers.report import ReplyReport
from llmclient.targets.keys import ask_for_key
from llmclient.targets.target import Target
from llmclient.tenants.access import Access
from llmclient.translate.history import inline_limit
from llmclient.translate.quirks import ALL_MEDIA
from llmclient.translate.request import unsupported

_LIFETIME = 86_400  # Gemini takes no such figure, and keeps a file for two days.
_REUSED_FOR = _LIFETIME - 3600
_MOST_REMEMBERED = 4096
_PROCESSING_SECONDS = 600.0
_MOST_PDF_BYTES = {"openai": 50 * 2**20, "gemini": 50 * 2**20}  # They store a larger one, and do not read it.
_GEMINI_FILE = re.compile(r"files/[a-z0-9-]+")


class _File(NamedTuple):
    id: str
    uri: str | None  # Gemini refers to a file by this.
    made_at: float


# By account and content. A future's result is None if its upload failed, and then another call may try.
_files: dict[str, Future[_File | None]] = {}

if hasattr(os, "register_at_fork"):  # An upload that is under way never ends in the child.
    os.register_at_fork(after_in_child=_files.clear)


class Uploads:
    """One chat's large media, and the files that stand for them at each provider."""

    def __init__(self, call: CallContext, messages: list[ChatMessage]) -> None:
        self._call, self._messages = call, messages
        self._digests: dict[bytes, str] = {}
        self._used: dict[Target, dict[bytes, tuple[str, _File]]] = {}
        self._renewed: set[Target] = set()

    def messages_for(self, target: Target) -> list[ChatMessage]:
        """The messages to send. Until a file is uploaded, as in a preview, its digest stands for its id."""
        large, used = self._too_large(target), self._used.get(target, {})

        def refer(media: Media) -> Media:
            if media.data is None or media.data not in large:
                return media
            stand_in = f"upload-{self._digest(media.data)}"
            file = used[media.data][1] if media.data in used else _File(stand_in, stand_in, 0)
            url, id = (file.uri, None) if target.quirks["uploads"] == "gemini" else (None, file.id)
            size = len(media.data)
            return UploadedMedia(
                _type_of(media), None, url, id, media.filename, media.detail, media.cache, size
            )

        return [map_media(message, refer) for message in self._messages] if large else self._messages

    async def upload(self, access: Access, check: Callable[[], Awaitable[None]]) -> Access:
        """Upload what this provider lacks. `check` raises if it could not take the call anyway."""
        target = access.target
        if not (large := self._too_large(target)):
            return access
        for data in large:
            await anyio.to_thread.run_sync(self._digest, data)
        await check()
        if callable(function := access.key):  # It may give another account's key the next time.
            deadline = min(self._call.deadline, runtime.current().now() + target.deadlines.plain)
            try:
                key = await ask_for_key(function, lambda: deadline, access.paid_by == "tenant")
            except runtime.Expired:
                raise ProviderTimeoutError(
                    "the key function did not answer in time", code="timeout"
                ) from None
            access = replace(access, key=key)
        headers = access.headers(access.key if isinstance(access.key, str) else None, {})
        account = [access.tenant and access.tenant.id, target.provider.address(""), sorted(headers.items())]
        used = self._used[target] = {}
        for data, media in large.items():
            name = codec.digest(account, self._digest(data), _type_of(media))
            used[data] = name, await _once(name, _Sender(self._call.side_call(access), target, media).send)
        return access

    def forget_lost(self, target: Target, error: LlmError) -> bool:
        """Whether the error names a file of ours, which someone has deleted. It is uploaded again, once."""
        used = self._used.get(target, {}).values()
        lost = [name for name, file in used if file.id.rpartition("/")[2] in str(error)]
        if not lost or target in self._renewed:
            return False
        self._renewed.add(target)
        for name in lost:
            _files.pop(name, None)
        return True

    def _too_large(self, target: Target) -> dict[bytes, Media]:
        """The parts that are over a limit by themselves, and then the largest until the rest fit."""
        quirks, large = target.quirks, {}
        if not quirks["uploads"]:
            return {}
        found: list[Media] = []
        for message in self._messages:
            map_media(message, lambda media: found.append(media) or media)  # type: ignore[func-returns-value]
        total = sum([len(media.data or b"") for media in found])
        most = quirks["inline_bytes"].get(ALL_MEDIA, math.inf)
        for media in sorted(found, key=lambda media: -len(media.data or b"")):
            if not media.data or not (total > most or len(media.data) > inline_limit(quirks, media)):
                continue
            if _takes_as_file(target, media):
                large[media.data] = media
                total -= len(media.data)
            elif len(media.data) > inline_limit(quirks, media):
                raise unsupported(
                    f"{media.media_type} of {len(media.data):,} bytes, even as an uploaded file"
                )
        if total > most:
            raise unsupported(f"more than {most:,} bytes of media that cannot be uploaded")
        return large

    def _digest(self, data: bytes) -> str:
        if data not in self._digests:
            self._digests[data] = hashlib.sha256(data).hexdigest()
        return self._digests[data]


def _type_of(media: Media) -> str:
    return (media.kind != "text" and sniff(media.data or b"")) or media.media_type


def _takes_as_file(target: Target, media: Media) -> bool:
    if _type_of(media) == "application/pdf":
        return len(media.data or b"") <= _MOST_PDF_BYTES.get(target.quirks["uploads"], math.inf)
    return target.provider.format != "openai-chat"  # It has no way to refer to an uploaded image or sound.


async def _once(name: str, upload: Callable[[], Awaitable[_File]]) -> _File:
    """The file that this process has made or is making under a name, or else a new one."""
    mine: Future[_File | None] = Future()
    while (known := _files.setdefault(name, mine)) is not mine:
        file = await runtime.wait_for(known)
        if file is not None and time.time() < file.made_at + _REUSED_FOR:
            return file
        if _files.get(name) is known:
            _files.pop(name, None)
    for oldest in list(_files)[:-_MOST_REMEMBERED]:
        _files.pop(oldest, None)
    file = None
    try:
        return (file := await upload())
    finally:
        mine.set_result(file)


class _Sender:
    """Uploads one file, in the vendor's way."""

    def __init__(self, call: CallContext, target: Target, media: Media) -> None:
        self._call, self._target, self._address = call, target, target.provider.address
        self._data, self._type = media.data or b"", _type_of(media)
        # Vendors judge a file by its suffix, and refuse many characters in its name.
        stem = re.sub(r"[^\w .-]", "_", os.path.splitext(media.filename or "file")[0])[:100]
        self._name = stem + (mimetypes.guess_extension(self._type) or "")

    async def send(self) -> _File:
        began, vendor = time.time(), self._target.quirks["uploads"]
        if vendor == "gemini":
            reply = await self._to_gemini()
            return _File(reply["name"], _text(reply, "uri"), began)
        path, fields = "/v1/files", {"expires_in_seconds": str(_LIFETIME)}
        if vendor == "openai":
            expiry = {"expires_after[anchor]": "created_at", "expires_after[seconds]": str(_LIFETIME)}
            path, fields = "/files", {"purpose": "user_data", **expiry}
        files = {"file": (self._name, self._data, self._type)}
        request = await anyio.to_thread.run_sync(
            PreparedRequest.multipart, self._address(path), fields, files
        )
        return _File(_text(await self._ask(request), "id"), None, began)

    async def _to_gemini(self) -> dict[str, Any]:
        start = PreparedRequest.json(
            self._address("/upload/v1beta/files"), {"file": {"display_name": self._name}}, []
        )
        start.headers = {
            "x-goog-upload-protocol": "resumable",
            "x-goog-upload-command": "start",
            "x-goog-upload-header-content-length": str(len(self._data)),
            "x-goog-upload-header-content-type": self._type,
        }
        # Only the id is taken from this URL, so that a reply cannot send the file and the key elsewhere.
        id = parse_qs(urlsplit(_text(await self._ask(start), "x-goog-upload-url")).query).get(
            "upload_id", [""]
        )[0]
        url = self._address(f"/upload/v1beta/files?upload_id={quote(id, safe='')}&upload_protocol=resumable")
        headers = {"x-goog-upload-command": "upload, finalize", "x-goog-upload-offset": "0"}
        reply = await self._ask(PreparedRequest("POST", url, self._data, [], None, self._type, headers))
        file = reply.get("file")
        if not isinstance(file, dict) or not _GEMINI_FILE.fullmatch(name := _text(file, "name")):
            raise malformed("the reply to an upload names no file")
        now = runtime.current().now
        deadline = min(self._call.deadline, now() + _PROCESSING_SECONDS)
        pause = 0.05
        while file.get("state") == "PROCESSING":
            if now() + (pause := min(2 * pause, 5)) > deadline:
                raise ProviderTimeoutError("the uploaded file was not ready in time", code="timeout")
            await runtime.sleep(pause)
            file = await self._ask(PreparedRequest("GET", self._address(f"/v1beta/{name}")))
        if file.get("state") == "FAILED":
            raise BadRequestError("the provider could not process the uploaded file", code="upload_failed")
        return {**file, "name": name}

    async def _ask(self, request: PreparedRequest) -> dict[str, Any]:
        return await Run(_FileRequest(self._call, request), [self._target]).complete()


def _text(reply: dict[str, Any], name: str) -> str:
    if not isinstance(value := reply.get(name), str) or not value:
        raise malformed(f"the reply to an upload has no {name}")
    return value


class _FileRequest(Lookup[dict[str, Any]]):
    """One request to a files API. Its result is the reply's JSON, or its headers if it has no body."""

    name = "upload"
    billed = False

    def __init__(self, call: CallContext, request: PreparedRequest) -> None:
        super().__init__(call)
        self._request = request

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        return self._request

    def decoder(self, target: Target, request: PreparedRequest) -> BodyDecoder[dict[str, Any]]:
        def read(body: bytes, report: ReplyReport) -> dict[str, Any]:
            report.usage = Usage(0, 0)
            return read_json(body, codec.OBJECT.decode) if body.strip() else {}

        return BodyDecoder(read)

    async def finish(self, exchange: Exchange) -> dict[str, Any]:
        return await super().finish(exchange) or dict(exchange.headers())
