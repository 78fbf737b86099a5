"""Hooks: the user's own code before a call, on each event, on the answer and at the end."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from llmclient import runtime
from llmclient.callbacks import call_in_caller, notify_caller
from llmclient.calls.options import CallKind
from llmclient.chain.call import CallContext
from llmclient.core.messages import ChatMessage, Text, final_text, map_text
from llmclient.core.output import Mismatch
from llmclient.core.plain import EMPTY, FrozenDict
from llmclient.core.prompt import read_prompt, to_messages
from llmclient.core.response import Attempt, Note, Response
from llmclient.core.settings import nearest
from llmclient.errors import ConfigurationError, LlmError, OutputValidationError, ProviderError
from llmclient.tenants.tenant import Tenant

_METHODS = ("before", "event", "after", "ended")
_OWN_FIELDS = ("tenant", "metadata")
_CLOSING_SECONDS = 5.0


class Call(msgspec.Struct, frozen=True):
    """One call, as a hook sees it.

    `operation` is `generate`, `embed`, `rerank`, `count_tokens`, `list_models`, `check`, `batch_status` or
    `batch_cancel`. `options` has the keywords that the call itself gave, without the client's defaults.
    `messages` or `texts` may be empty.
    """

    id: str
    operation: str
    messages: tuple[ChatMessage, ...] = ()
    texts: tuple[str, ...] = ()
    options: Mapping[str, Any] = EMPTY
    tenant: Tenant | None = None
    metadata: Mapping[str, Any] = EMPTY
    stream: bool = False
    preview: bool = False  # It comes from `preview`, so nothing will be sent.
    attempts: tuple[Attempt, ...] = ()  # In `ended`, all that were made, even if a hook refused the answer.

    def replace(self, **fields: Any) -> Self:
        """A copy with other `messages`, `texts`, `options`, `tenant` or `metadata`."""
        readers: dict[str, Callable[[Any], Any]] = {
            "messages": lambda prompt: tuple(to_messages(prompt)),
            "texts": lambda texts: (texts,) if isinstance(texts, str) else tuple(texts),
            "options": FrozenDict,
            "tenant": lambda tenant: tenant,
            "metadata": FrozenDict,
        }
        if unknown := fields.keys() - readers.keys():
            raise TypeError(
                f"a call's {min(unknown)} cannot be replaced, only its {', '.join(readers)}. "
                "Change an option with options={**call.options, 'name': value}"
            )
        return replace(self, **{name: readers[name](value) for name, value in fields.items()})

    def map_text(self, change: Callable[[str], str]) -> Self:
        """A copy in which `change` has been applied to all the text that the caller gave.

        That is `texts`, the `system` option, and the messages with their tool calls, results and text files.
        """
        options = dict(self.options)
        if isinstance(system := options.get("system"), Text):
            options["system"] = replace(system, text=change(system.text))
        elif system is not None:
            options["system"] = change(system)
        messages = [map_text(message, change) for message in self.messages]
        return self.replace(messages=messages, texts=map(change, self.texts), options=options)

    def __repr__(self) -> str:
        return f"Call({self.id!r}, {self.operation!r})"  # Its options may hold secrets.


class Hook(NamedTuple):
    """The methods of one of the user's objects."""

    name: str
    before: Callable[..., Any] | None
    event: Callable[..., Any] | None
    after: Callable[..., Any] | None
    ended: Callable[..., Any] | None


class Hooks:
    """A client's hooks, in order."""

    def __init__(self, hooks: object) -> None:
        if not isinstance(hooks, list | tuple):
            raise ConfigurationError("hooks must be a list, as in hooks=[AuditLog()]")
        self.all = [_read_hook(hook) for hook in hooks]
        self.guard_prompts = any([hook.before is not None for hook in self.all])
        self.guard_answers = any([hook.after is not None or hook.event is not None for hook in self.all])
        self.unfinished: set[Future[None]] = set()  # The `ended` methods that are still running.

    async def aclose(self) -> None:
        """Nobody waits for the `ended` of a cancelled call, so closing the client gives it time to finish."""
        with runtime.cancel_scope(runtime.current().now() + _CLOSING_SECONDS):
            for ending in list(self.unfinished):
                await runtime.wait_for(ending)


def _read_hook(hook: object) -> Hook:
    if inspect.isclass(hook):
        raise ConfigurationError(f"a hook is an object, not a class: write {hook.__name__}()")
    name = getattr(hook, "__name__", type(hook).__name__)
    methods = [getattr(hook, method, None) for method in _METHODS]
    if not any(methods) or not all([method is None or callable(method) for method in methods]):
        raise ConfigurationError(f"the hook {name} needs a method named before, event, after or ended")
    # A guard whose name is mistyped would let everything through.
    missing = [method for method, found in zip(_METHODS, methods, strict=True) if found is None]
    for attribute, value in vars(type(hook)).items():
        is_public_method = inspect.isfunction(value) and attribute not in _METHODS and attribute[0] != "_"
        if is_public_method and (meant := nearest(attribute, missing, cutoff=0.8)):
            raise ConfigurationError(f"the hook {name} has a method {attribute}: name it {meant}")
    return Hook(name, *methods)


async def call_hook(method: Callable[..., Any], *arguments: object) -> Any:
    result = await call_in_caller(method, *arguments)
    return await result if result is not None and inspect.isawaitable(result) else result


def wrong_return(hook: Hook, method: str, value: object, wanted: str) -> ConfigurationError:
    return ConfigurationError(f"{hook.name}.{method} returned {type(value).__name__}: return {wanted}")


class HookedCall:
    """One call on its way through the hooks. `call` and `context` are as the `before` methods left them."""

    _has_begun = _has_ended = False
    _endings: Sequence[Future[None]] = ()

    def __init__(
        self,
        hooks: Hooks,
        kind: CallKind,
        call: Call,
        context: CallContext,
        new_context: Callable[[CallKind, Call], CallContext],
    ) -> None:
        self.call, self.context = call, context
        self.hooks, self.kind = hooks, kind
        self._given_messages = call.messages
        self._new_context = new_context

    def subject(self) -> list[Any]:
        """The texts or the messages to send. A hook's messages must ask something, as a caller's must."""
        messages = self.call.messages
        if self.kind.takes_texts:
            return list(self.call.texts)
        return list(messages) if messages is self._given_messages else read_prompt(messages)

    async def before(self) -> Any:
        """Run each `before`. Return the result that one of them gave, or None if the call goes on."""
        for hook in () if self._has_begun else self.hooks.all:
            if hook.before is None or (value := await call_hook(hook.before, self.call)) is None:
                continue
            if (result := self._take(hook, value)) is not None:
                return result
        return None

    def resume(self, call: Call) -> None:
        """Go on with a call as the `before` methods left it earlier, and do not run them again."""
        self._has_begun = True
        self._given_messages = call.messages
        self._adopt(call)

    def before_preview(self) -> tuple[Any, tuple[Note, ...]]:
        """As `before`, with no waiting. There is a note for each `async` method, which cannot be run."""
        notes = []
        for hook in self.hooks.all:
            value = None if hook.before is None else hook.before(self.call)
            if inspect.isawaitable(value):
                getattr(value, "close", bool)()
                notes.append(
                    Note("hook_not_run", f"{hook.name}.before is async, so its changes are not shown")
                )
            elif value is not None and (result := self._take(hook, value)) is not None:
                return result, tuple(notes)
        return None, tuple(notes)

    async def after(self, result: Any, hooks: Iterable[Hook] | None = None) -> Any:
        """Return the result as each `after` leaves it."""
        for hook in hooks or self.hooks.all:
            if (
                hook.after is not None
                and (value := await call_hook(hook.after, self.call, result)) is not None
            ):
                result = self._checked(hook, "after", value, "None")
        return result

    def end(self, outcome: object) -> None:
        """Start each `ended`, once. This never waits, so it is safe in a cancelled task."""
        if self._has_ended:
            return
        self._has_ended = True
        if isinstance(outcome, BaseException) and not isinstance(outcome, Exception):
            outcome = self.cancellation()
        for hook in self.hooks.all:
            if hook.ended is None:
                continue
            call = replace(self.call, attempts=tuple(self.context.attempts))
            if ending := notify_caller(f"{hook.name}.ended", None, hook.ended, call, outcome):
                self._endings = [*self._endings, ending]
                self.hooks.unfinished.add(ending)
                ending.add_done_callback(self.hooks.unfinished.discard)

    async def wait_until_ended(self) -> None:
        """The program may exit once the call has returned, and an audit log must have its line by then."""
        for ending in self._endings:
            await runtime.wait_for(ending)

    def cancellation(self) -> LlmError:
        error = ProviderError("closed by the caller", code="cancelled")
        error.attempts = tuple(self.context.attempts)
        return error

    def with_output(self, response: Response[Any]) -> Response[Any]:
        """A hook may have written the text, so the typed output is read from it again."""
        output = self.context.policy.get("output")
        if output is None or response.output is not None or response.finish_reason == "tool_calls":
            return response
        try:
            return replace(
                response, output=output.validate(final_text(response.message), self.context.output_is_wrapped)
            )
        except Mismatch as mismatch:
            error = OutputValidationError(response, [f"after a hook: {line}" for line in mismatch.lines])
        error.attempts = tuple(self.context.attempts)
        raise error

    def _take(self, hook: Hook, value: object) -> Any:
        if not isinstance(value, Call):
            return self._checked(hook, "before", value, "None, call.replace(...)")
        if (value.id, value.operation) != (self.call.id, self.call.operation):
            raise wrong_return(hook, "before", value, "a copy of the call that it was given")
        if len(value.texts) != len(self.call.texts):  # The caller matches results to texts by position.
            raise ConfigurationError(
                f"{hook.name}.before changed the number of texts: it may only reword them"
            )
        self._adopt(value)
        return None

    def _adopt(self, value: Call) -> None:
        if (value.options, value.tenant, value.metadata) != (
            self.call.options,
            self.call.tenant,
            self.call.metadata,
        ):
            earlier, self.context = self.context, self._new_context(self.kind, value)
            self.context.is_paid_for = earlier.is_paid_for
            value = replace(value, tenant=self.context.tenant, metadata=self.context.metadata)
        self.call = replace(value, options=own_options(value.options))

    def _checked(self, hook: Hook, method: str, value: Any, wanted: str) -> Any:
        # A guard that returns False means to refuse, and that must not pass for a count.
        if isinstance(value, bool) or not isinstance(value, self.kind.result):
            result = f"the result of {self.call.operation}, which is {self.kind.result.__name__}"
            raise wrong_return(hook, method, value, f"{wanted} or {result}; or raise")
        return self.with_output(value) if isinstance(value, Response) else value


def own_options(given: Mapping[str, Any]) -> FrozenDict:
    """The keywords of a call, but for those that `Call` has a field for."""
    if not given:
        return EMPTY
    return FrozenDict({k: value for k, value in given.items() if value is not None and k not in _OWN_FIELDS})
