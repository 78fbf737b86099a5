"""The one way into the chain. Every call passes the hooks, then the response cache, and then runs."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from llmclient import runtime
from llmclient.calls.chat import Chat
from llmclient.calls.diagnostics import preview
from llmclient.calls.hooks import Call, HookedCall, Hooks, own_options
from llmclient.calls.options import GENERATE, CallKind
from llmclient.calls.streaming import ChatRun, Source
from llmclient.chain.call import CallContext, Services
from llmclient.chain.run import Run
from llmclient.core.messages import ChatMessage
from llmclient.core.response import Note, Preview, Response
from llmclient.core.settings import read_options
from llmclient.errors import ConfigurationError, LlmError
from llmclient.targets.chains import ChainSelector

if TYPE_CHECKING:
    from llmclient.calls.bulk import BulkJob
    from llmclient.calls.caching import CachedCalls

T = TypeVar("T")
Perform: TypeAlias = Callable[[CallContext, Any], Awaitable[T]]  # Takes the call's messages or texts.


class Postponed(Exception):
    """The call has gone into a vendor's batch. It has not ended, and is taken up again when that has."""


def complete_chat(call: CallContext, messages: list[ChatMessage]) -> Awaitable[Response[Any]]:
    return Run(Chat(call, messages)).complete()


class Dispatcher:
    def __init__(
        self,
        services: Services,
        chains: ChainSelector,
        defaults: Mapping[str, Any],
        hooks: Hooks,
        cache: "CachedCalls | None",
        has_chosen_state: bool,
    ) -> None:
        self.hooks = hooks
        self.unjournalled: set[BulkJob] = set()  # Batched jobs that no later run could collect.
        self._services, self._chains, self._defaults = services, chains, defaults
        self._cache = cache
        self._has_chosen_state = has_chosen_state

    @property
    def is_overridden(self) -> bool:
        """Whether a test has put another chain in the place of the client's."""
        return self._chains.is_overridden

    async def end_jobs(self) -> None:
        """The client is closing. A vendor would go on with an unjournalled job, and bill for it."""
        for job in list(self.unjournalled):
            if job.runtime.loop is runtime.current().loop:
                job.cancel()
                await job.join()

    def context(self, kind: CallKind, given: Mapping[str, Any], id: str = "") -> CallContext:
        """Check a call's keywords, and choose its chain."""
        options = read_options(given, kind.options)
        call = CallContext(self._services, self._chains.choose(options), options, self._defaults, id)
        call.given = given
        return call

    def check_budget(self, options: Mapping[str, Any]) -> None:
        """A budget in memory is a weaker cap than it looks, so the user has to ask for that by name."""
        tenant = options.get("tenant")
        if tenant is not None and tenant.budget is not None and not self._has_chosen_state:
            raise ConfigurationError(
                f"tenant {tenant.id} has a budget, so the client needs a state to keep its spending in. "
                "Pass state=SqliteState(path) to keep it over restarts on one machine, "
                "state=RedisState(url) to share it between machines, or "
                "state=MemoryState() to count in this process alone, from nothing at each start. "
                'In a configuration file, set state.path, state.url or state = "memory"; '
                "in variables, LLMCLIENT_STATE_PATH, LLMCLIENT_STATE_URL or LLMCLIENT_STATE=memory"
            )

    def cache_for(self, call: CallContext) -> "CachedCalls | None":
        """None if the call must neither read nor write the cache."""
        if self._cache is None or call.policy.get("response_cache") is False:
            return None
        # A test's fake must not be answered for by an earlier test, and an agent must run its tools.
        if self._chains.is_overridden or any([target.quirks["runs_tools"] for target in call.chain.targets]):
            return None
        return self._cache

    async def run(self, kind: CallKind, call: CallContext, subject: Sequence[Any], perform: Perform[T]) -> T:
        """Return the result of a call that does not stream. `subject` is its messages or texts."""
        if (hooked := self.hooked(kind, call, subject)) is not None:
            return await self.run_hooked(hooked, perform)
        result: T = await self._perform(kind, call, subject, perform, None)
        return result

    async def run_hooked(self, hooked: HookedCall, perform: Perform[T]) -> T:
        """As `run`, for what `hooked` gave."""
        result: T
        try:
            if (result := await hooked.before()) is not None:
                result = await hooked.after(result)
            else:
                subject = hooked.subject()
                result = await self._perform(hooked.kind, hooked.context, subject, perform, hooked)
        except Postponed:
            raise
        except BaseException as error:
            hooked.end(error)
            if isinstance(error, Exception):
                await hooked.wait_until_ended()
            raise
        hooked.end(result)
        await hooked.wait_until_ended()
        return result

    def stream(self, call: CallContext, messages: list[ChatMessage]) -> Source:
        hooked = self.hooked(GENERATE, call, messages, stream=True)
        self.check_budget(call.options)
        if hooked is None and self.cache_for(call) is None:
            return ChatRun(Chat(call, messages, streaming=True))
        from llmclient.calls.relay import Relay

        return Relay(call, messages, hooked, self.cache_for)

    def preview(self, call: CallContext, messages: list[ChatMessage], stream: bool) -> list[Preview]:
        notes: tuple[Note, ...] = ()
        if (hooked := self.hooked(GENERATE, call, messages, stream, preview=True)) is not None:
            answer, notes = hooked.before_preview()
            call, messages = hooked.context, hooked.subject()
            if answer is not None:
                why = LlmError("a hook answers this call, so nothing would be sent")
                return [Preview(target.name, "", {}, {}, notes, why) for target in call.chain.targets]
        chat = Chat(call, messages, stream)
        return [preview(chat, target, notes) for target in call.chain.targets]

    async def _perform(
        self,
        kind: CallKind,
        call: CallContext,
        subject: Sequence[Any],
        perform: Perform[Any],
        hooked: HookedCall | None,
    ) -> Any:
        if call.tenant is not None and kind.billed:
            self.check_budget(call.options)
        if kind is GENERATE and (cache := self.cache_for(call)) is not None:
            if call.is_paid_for:
                call.policy["response_cache"] = "refresh"
            return await cache.generate(call, list(subject), perform, hooked)
        result = await perform(call, subject)
        return result if hooked is None else await hooked.after(result)

    def hooked(
        self,
        kind: CallKind,
        context: CallContext,
        subject: Sequence[Any],
        stream: bool = False,
        preview: bool = False,
    ) -> HookedCall | None:
        """The call as the hooks will see it, or None if there are none."""
        if not self.hooks.all:
            return None
        messages, texts = ((), tuple(subject)) if kind.takes_texts else (tuple(subject), ())
        options = own_options(context.given)
        call = Call(
            context.id, kind.name, messages, texts, options, context.tenant, context.metadata, stream, preview
        )
        return HookedCall(self.hooks, kind, call, context, self._context_after_hook)

    def _context_after_hook(self, kind: CallKind, call: Call) -> CallContext:
        given = {"tenant": call.tenant, "metadata": call.metadata, **call.options}
        context = self.context(kind, given, call.id)
        if call.stream:
            self.check_budget(context.options)
        return context
