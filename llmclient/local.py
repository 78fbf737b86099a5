"""The `local:` provider, which runs a model in this process with mistralrs.

The adapter speaks Chat Completions to an engine that needs no socket. Loading the model and generating both
block, so the engine does them in threads.
"""

import functools
import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Self, TypeVar, Unpack

import anyio.to_thread

from llmclient import codec
from llmclient.core.http import HttpRequest
from llmclient.errors import ConfigurationError, ModelNotFoundError, UnavailableError
from llmclient.extras import needs_extra
from llmclient.formats.openai_chat import OpenAIChat
from llmclient.providers.base import ProviderOptions
from llmclient.providers.filters import Stops
from llmclient.providers.vendors import Vendor
from llmclient.translate.quirks import CHAT_ONLY, LOGPROBS, PENALTIES, same_names
from llmclient.transport.failures import root_cause

_VENDOR = Vendor(
    "local",
    "openai-chat",
    "http://in-process",
    hosted=False,
    quirks={
        "lacks": CHAT_ONLY,
        "fields": same_names("max_tokens", "temperature", "top_p", "top_k", "stop", *PENALTIES, *LOGPROBS),
        "max_stops": 1000,
        "stream_body": {},  # The engine passes every field on, and mistralrs refuses one that it lacks.
        "names": False,
        "reasoning": {},
        "tools": "no",  # A template without tools ignores them and says nothing.
        "dialect": "openai",  # This dialect forbids extra keys, which a small model would go on inventing.
        "media": "",
        "media_urls": "",
        "file_ids": False,
    },
)

T = TypeVar("T")

_FILES = ["*.json", "*.safetensors", "*.jinja"]
_USE_A_FOLDER = (
    "To use a copy from elsewhere, put its config.json, tokenizer and safetensors files in a folder, "
    "and name that: 'local:path/to/folder'"
)
# Without this, a small model pads an open object with whitespace until its tokens run out.
_NO_PADDING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# A model is hundreds of megabytes, so clients that name the same one share it.
_runners: dict[tuple[str, str | None], Any] = {}
_loading = threading.Lock()


class Local(OpenAIChat):
    """A Hugging Face model id or a folder, run in this process. `quantize` is a type such as "Q8_0"."""

    vendor = _VENDOR

    def __init__(
        self, model: str, *, quantize: str | None = None, **options: Unpack[ProviderOptions]
    ) -> None:
        super().__init__(model, **options)
        self._quantize = quantize
        self.engine = LocalEngine(self.model, quantize)

    def for_model(self, model: str) -> Self:
        other = super().for_model(model)
        other.engine = LocalEngine(model, self._quantize)
        return other


async def _in_thread(work: Callable[[], T]) -> T:
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)


class LocalEngine:
    """An engine that answers from a model in this process."""

    def __init__(self, model_id: str, quantize: str | None) -> None:
        self._model_id = model_id
        self._quantize = quantize

    async def send(self, request: HttpRequest) -> "_Reply":
        request.connected = True
        runner = await _in_thread(functools.partial(load, self._model_id, self._quantize))
        return _Reply(answer(runner, self._model_id, request.body))

    async def aclose(self) -> None:
        """The model stays loaded for the life of the process."""


class _Reply:
    status = 200

    def __init__(self, events: Generator[bytes]) -> None:
        self.headers: Mapping[str, str] = {}
        self._events: Generator[bytes] | None = events

    async def read(self) -> bytes:
        events = self._events
        return b"" if events is None else await _in_thread(lambda: next(events, b""))

    def close(self) -> None:
        # Dropping the generator stops the generation. It cannot be closed, since a thread may be running it.
        self._events = None


def _mistralrs() -> Any:
    os.environ.setdefault("RUST_LOG", "off")  # It would log to stdout.
    with needs_extra("local", "A `local:` model"):
        import mistralrs
    return mistralrs


def load(model: str, quantize: str | None) -> Any:
    """Return the runner for a model, and download and load the model first if need be."""
    with _loading:
        if (model, quantize) not in _runners:
            mistralrs = _mistralrs()
            which = mistralrs.Which.Plain(model_id=_folder(model))
            try:
                _runners[model, quantize] = mistralrs.Runner(
                    which, token_source="none", in_situ_quant=quantize
                )
            except Exception as error:
                raise UnavailableError(f"cannot load {model}: {_reason(error)}", retryable=False) from None
        return _runners[model, quantize]


def _folder(model: str) -> str:
    folder = os.path.expanduser(model)
    if os.path.isdir(folder):
        if not os.path.isfile(os.path.join(folder, "config.json")):
            raise ConfigurationError(f"the model folder {model} has no config.json")
        return os.path.abspath(folder)
    with needs_extra("local", "A `local:` model"):
        import huggingface_hub
        from huggingface_hub import errors
    try:
        # The runner's own downloader ignores SSL_CERT_FILE. This one also shows a progress bar.
        return str(huggingface_hub.snapshot_download(model, allow_patterns=_FILES))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        why = f" ({_download_problem(error)})" if hub_status(error) else ""
        raise ModelNotFoundError(
            f"{model} is neither a folder nor a Hugging Face model open to you{why}. {_USE_A_FOLDER}"
        ) from None
    except Exception as error:
        raise UnavailableError(
            f"cannot download {model}: {_download_problem(error)}. {_USE_A_FOLDER}", retryable=False
        ) from None


def hub_status(error: BaseException) -> int | None:
    """The HTTP status behind a failed download, if the hub answered at all."""
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in _causes(error))
    return next(filter(None, statuses), None)


def _download_problem(error: BaseException) -> str:
    """Describe a failed download. The hub's own text quotes URLs, which may hold secrets."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    if status := hub_status(error):
        return f"the model hub answered HTTP {status}"
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    return root_cause(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def answer(runner: Any, model: str, body: bytes) -> Generator[bytes]:
    """Yield the answer as server-sent events, even for a plain call, since only a stream can be abandoned."""
    try:
        for frame in _frames(runner, codec.OBJECT.decode(body)):
            yield _event({"model": model, **frame})
    except Exception as error:
        status = 400 if isinstance(error, ValueError | TypeError) else 500
        yield _event({"error": {"message": _reason(error), "code": status}})


def _frames(runner: Any, request: dict[str, Any]) -> Generator[dict[str, Any]]:
    # Stop sequences are applied here, because mistralrs misses one that is both a token and a part of another
    # token.
    stops = Stops(tuple(request.pop("stop"))) if "stop" in request else None
    if wanted := request.pop("response_format", None):
        schema = {**wanted["json_schema"]["schema"], "x-guidance": _NO_PADDING}
        request.update(grammar_type="json_schema", grammar=codec.to_text(schema))
    chat = _mistralrs().ChatCompletionRequest(**{**request, "model": "default", "stream": True})
    for chunk in runner.send_chat_completion_request(chat):
        choice, usage = chunk.choices[0], chunk.usage
        text, finish = choice.delta.content or "", choice.finish_reason
        if stops is not None:
            text = stops.feed(text)
            if stops.hit:
                finish = "stop"
            elif finish:
                text += stops.held
        delta = {"content": text, "reasoning_content": choice.delta.reasoning_content}
        counts = usage and {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
        }
        is_cut = stops is not None and stops.hit and not text
        wanted = choice.logprobs and not is_cut
        logprobs = (
            {"content": [_logprob(choice.logprobs, request.get("top_logprobs", 0))]} if wanted else None
        )
        yield {"choices": [{"delta": delta, "finish_reason": finish, "logprobs": logprobs}], "usage": counts}
        if finish:
            return


def _logprob(chosen: Any, count: int) -> dict[str, Any]:
    """An alternative's `token` is its number, and its `bytes` is its text."""
    top = [{"token": other.bytes or "", "logprob": other.logprob} for other in chosen.top_logprobs[:count]]
    return {"token": chosen.token, "logprob": chosen.logprob, "top_logprobs": top}


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0]  # A Rust backtrace can follow.


def _event(frame: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % codec.encode(frame)
