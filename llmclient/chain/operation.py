"""What the chain needs to know of a kind of call: chat, embedding, counting, listing or one yet to come."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import msgspec

from llmclient.chain.call import CallContext
from llmclient.core.events import Event
from llmclient.core.response import Note
from llmclient.errors import BudgetExceededError, LlmError
from llmclient.providers.report import ReplyReport
from llmclient.targets.target import Target
from llmclient.tenants.access import Access
from llmclient.translate.history import encode_for_wire

if TYPE_CHECKING:
    from llmclient.chain.exchange import Exchange

T = TypeVar("T")


class PreparedRequest(msgspec.Struct):
    """A request for one provider, but for its key and headers."""

    method: str
    url: str
    body: bytes = b""
    notes: list[Note] = []
    context: Any = None  # Whatever the operation needs in order to read the reply.
    content_type: str | None = None  # For a body that is not JSON.
    headers: Mapping[str, str] | None = None  # Those that this one request needs.
    secrets: tuple[str, ...] = ()  # Those in the body, which an error may echo.

    @classmethod
    def json(
        cls, url: str, body: Mapping[str, Any], notes: list[Note], context: Any = None
    ) -> "PreparedRequest":
        encoded, was_fixed = encode_for_wire(body)
        if was_fixed:
            notes.append(Note("surrogate_replaced", "half of a surrogate pair was sent as U+FFFD"))
        return cls("POST", url, encoded, notes, context)

    @classmethod
    def multipart(
        cls, url: str, fields: Mapping[str, str], files: Mapping[str, tuple[str, bytes, str]]
    ) -> "PreparedRequest":
        """An upload. Each file is its name, its bytes and its media type."""
        import httpx

        written = httpx.Request("POST", url, data=fields, files=files)
        return cls("POST", url, written.read(), content_type=written.headers["content-type"])


class Estimate(msgspec.Struct, frozen=True):
    """The size of a request, by which rate limits and budgets reserve before it is sent."""

    prompt_bytes: int = 0
    overhead_tokens: int = 0  # The most that the provider adds to the prompt.
    most_answer_tokens: int | None = 0  # None if nothing limits the answer.
    likely_answer_tokens: int = 0
    is_elastic: bool = False  # A budget may shorten the answer.
    searches: int = 0  # The most that the provider may run, each with a fee.

    @property
    def most_prompt_tokens(self) -> int:
        """No token is shorter than a byte."""
        return self.prompt_bytes + self.overhead_tokens

    @property
    def likely_tokens(self) -> int:
        return self.prompt_bytes // 4 + self.likely_answer_tokens


class ReplyDecoder(Protocol):
    """Reads one reply with a 2xx status. It raises only `ProviderError`."""

    ended: bool  # Nothing more is needed from the connection.

    @property
    def report(self) -> ReplyReport: ...

    def feed(self, chunk: bytes) -> None:
        """Read the next bytes, or the end if there are none."""

    def salvage(self) -> bool:
        """The connection has failed. Say whether the reply is whole all the same."""


class AttemptFailed(Exception):
    """Carries an attempt's error to the run, which tells it apart from an error of the user's own code."""

    def __init__(self, error: LlmError) -> None:
        self.error = error


class Operation(Generic[T]):
    """One request's worth of work, which any provider of the chain may do. Its result is a `T`.

    A subclass overrides `prepare`, `decoder` and `finish`, and the rest only where the default does not fit.
    """

    name: ClassVar[str]  # That of the client's method. Each name has its own health.
    billed: ClassVar[bool] = True  # It is paid for, and so counts against a budget.
    has_effects: ClassVar[bool] = False  # An agent gateway may run its tools for it.
    streaming = False  # The caller is given events as they come.
    hedge_after: float | None = None
    needs_staging = False  # `stage` must be awaited before a provider is asked.

    def __init__(self, call: CallContext) -> None:
        self.call = call

    def why_not(self, target: Target) -> str | None:
        """Why this provider can never do it, such as "it cannot embed". Such a provider needs no key."""
        return None

    def settings(self, target: Target) -> Mapping[str, Any]:
        """The options that shape this provider's request."""
        return {}

    async def stage(self, access: Access, check: Callable[[], Awaitable[None]]) -> Access:
        """Put in place what the request will refer to, and return the access to send it with.

        Await `check` before any such work: it raises if the request could not be sent anyway. Raise
        `ProviderError` for the provider to be passed over.
        """
        return access

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        """`allowance` is the longest answer that a budget covers. Raises `UnsupportedError` to be skipped."""
        raise NotImplementedError

    def estimate(self, access: Access, request: PreparedRequest) -> Estimate:
        return Estimate()

    def decoder(self, target: Target, request: PreparedRequest) -> ReplyDecoder:
        raise NotImplementedError

    def resumes(self, exchange: "Exchange") -> bool:
        """Whether a whole reply only paused, and the provider is to be asked for the rest."""
        return False

    def start_afresh(self) -> None:
        """The answer so far is given up, so the next request must not resume it."""

    async def finish(self, exchange: "Exchange") -> T:
        """The result of a whole reply. Raises `AttemptFailed` if that will not do."""
        raise NotImplementedError

    def answered(self, exchange: "Exchange", result: T) -> T:
        """The attempt is closed and recorded. Give the final result."""
        return result

    def explain(self, error: BudgetExceededError) -> None:
        """The run is about to end with this error. Add what the caller needs to know."""

    def amend(self, exchange: "Exchange", error: LlmError) -> bool:
        """Change this provider's next request so that it may not fail so again. Say if it was changed."""
        return False

    # The rest is only for an operation that streams.

    def last_event(self, result: T) -> Event:
        raise NotImplementedError

    def keep_partial(self, exchange: "Exchange") -> None:
        """An attempt whose content the caller has been given is about to be closed."""

    def can_continue(self, exchange: "Exchange") -> bool:
        """Whether another attempt could go on from what was kept."""
        return False

    def continue_from_partial(self) -> None:
        raise NotImplementedError

    def interruption(self, cause: LlmError) -> LlmError:
        """The error for a caller who has been given content."""
        return cause
