"""What embedding, counting and listing share: calls that ask for no answer text, made one after another."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar

from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.calls.health import for_operation
from llmclient.calls.options import OPTIONS
from llmclient.chain.call import Call
from llmclient.chain.connect import Services
from llmclient.chain.run import Run
from llmclient.core.messages import ChatMessage
from llmclient.core.policies import Timeouts
from llmclient.core.response import Attempt, Response, Usage
from llmclient.errors import LlmError, UnsupportedError
from llmclient.providers.base import Translation
from llmclient.providers.decoder import Decoder
from llmclient.providers.draft import Draft
from llmclient.providers.lookups.base import Lookup, LookupDecoder
from llmclient.targets.chains import ProviderChain
from llmclient.targets.pool import Providers
from llmclient.targets.target import Target
from llmclient.tenants.access import Access
from llmclient.tenants.tenant import Tenant

T = TypeVar("T")


class ListOptions(TypedDict, total=False):
    """The keywords of `list_models`."""

    providers: Providers | None
    timeout: float | Timeouts | None
    total_timeout: float | None
    tenant: Tenant | None
    headers: Mapping[str, Mapping[str, str]] | None


class EmbedOptions(ListOptions, total=False):
    """The keywords of `embed`."""

    extra_body: Mapping[str, Mapping[str, Any]] | None


LIST_OPTIONS = {name: OPTIONS[name] for name in ListOptions.__annotations__}
EMBED_OPTIONS = {name: OPTIONS[name] for name in EmbedOptions.__annotations__}


class Errand:
    """One call of the user's. Its requests share its options, its `total_timeout` and its attempts."""

    def __init__(
        self, services: Services, roster: ProviderChain, options: dict[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        self.roster = roster
        self.options = {name: value for name, value in options.items() if name in EMBED_OPTIONS}
        self.defaults = {name: value for name, value in defaults.items() if name in EMBED_OPTIONS}
        self.attempts: list[Attempt] = []
        self._services = services
        self._now = runtime.current().now
        self._began = self._now()

    async def run(self, call: "LookupCall[Any]", targets: list[Target] | None = None) -> Response[Any]:
        """Take one request through the chain. What it found is then in `call.found`."""
        call.spent = self._now() - self._began
        run = Run(self._services, call, targets)
        try:
            await run.advance()
        except LlmError as error:
            self.attempts += error.attempts
            error.attempts = tuple(self.attempts)
            raise
        assert run.response is not None
        self.attempts += run.response.attempts
        return run.response


class LookupCall(Call, Generic[T]):
    """Override `translate` and `read`."""

    found: T
    answered_by: Target

    def __init__(self, errand: Errand) -> None:
        super().__init__(errand.roster, [], errand.options, errand.defaults, live=False)

    def read(self, target: Target, data: bytes, draft: Draft) -> T:
        raise NotImplementedError

    def settings(self, target: Target) -> dict[str, Any]:
        return {}

    def is_open_ended(self, target: Target) -> bool:
        return False

    def decoder(self, target: Target, translation: Translation) -> Decoder:
        def read(data: bytes, draft: Draft) -> None:
            self.found, self.answered_by = self.read(target, data, draft), target
            if not self.billed:
                draft.usage = Usage(0, 0)

        return LookupDecoder(translation.request, read)

    def access(self, target: Target) -> Access:
        access = super().access(target)
        scope = for_operation(access.scope, self.operation)
        return replace(access, scope=scope if self.billed else replace(scope, tenant_budget=None))


def request_for(
    target: Target, path: str, body: dict[str, Any] | None = None, paid_for: Sequence[str] = ()
) -> Translation:
    """A POST of the body or, with none, a GET."""
    provider = target.provider
    request = Lookup([ChatMessage("user", text) for text in paid_for], False, target.quirks, provider.issuer)
    if body is None:
        return Translation(request, provider.address(path), b"", "GET")
    encoded, was_fixed = codec.encode_fixing(body)
    request.size = len(encoded)
    if was_fixed:
        request.note("surrogate_replaced", "half of a surrogate pair was sent as U+FFFD")
    return Translation(request, provider.address(path), encoded)


def passed_over(why: str) -> UnsupportedError:
    return UnsupportedError(f"passed over: {why}", code="unsupported")
