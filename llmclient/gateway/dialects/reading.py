"""A request on its way to being a call's messages and options."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llmclient import codec
from llmclient.calls.hooks import Hooks
from llmclient.calls.options import OPTIONS
from llmclient.core.messages import ChatMessage, check_message
from llmclient.core.openai_shape import read_cache_mark
from llmclient.core.provider_tools import HostedTool, read_hosted_tool
from llmclient.core.response import Attempt, Note
from llmclient.core.tools import Tool
from llmclient.core.verbatim import Verbatim
from llmclient.errors import InvalidRequestError
from llmclient.gateway import seals
from llmclient.gateway.refusals import Refusal
from llmclient.gateway.schemas import typed_output

_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}
_TOOL_KEYS = frozenset(("type", "name", "description", "strict", "cache_control"))
# The keys of a message or a block that the readers take, or that say nothing to a model.
_READ_KEYS = frozenset(
    "type role id status name phase content text cache_control tool_calls tool_call_id images reasoning "
    "reasoning_content reasoning_details thinking_blocks thinking signature data image_url input_audio file "
    "filename file_data file_url detail source title context input tool_use_id is_error call_id arguments "
    "namespace output summary encrypted_content".split()
)


class Reading:
    """What a dialect has made of a body so far.

    A part that cannot be read is no error yet, since a provider of the caller's format may know it. It makes
    the request untranslatable. Only what no provider could take raises `Refusal`.
    """

    untranslatable: str | None = None
    wants_usage = False  # In a stream of chat chunks.
    _unknown_wish: str | None = None  # An untranslatable tool or option, which may shape the answer.

    def __init__(self, body: dict[str, Any], hooks: Hooks) -> None:
        self.hooks = hooks
        self.body = body  # For a provider of this format.
        self.unknown = {name: value for name, value in body.items() if value is not None}
        self.messages: list[ChatMessage] = []
        self.options: dict[str, Any] = {}
        self.notes: list[Note] = []  # Of changes that hold for every provider.
        self._losses: list[Note] = []  # Of those that hold in translation.
        self._issuers: set[str] = set()
        self.remove("model")
        self.stream: bool = self.take("stream", bool) or False
        self.remove("stream")

    def take(self, name: str, *kinds: type) -> Any:
        """A field's value or None. The field is now a known one."""
        value = self.unknown.pop(name, None)
        if kinds and value is not None and type(value) not in kinds:
            raise Refusal(f"`{name}` must be {' or '.join([_KINDS[kind] for kind in kinds])}.")
        return value

    def take_objects(self, name: str, is_required: bool = False) -> list[dict[str, Any]]:
        items: list[Any] = self.take(name, list) or []
        if is_required and not items:
            raise Refusal(f"`{name}` is missing or empty.")
        for index, item in enumerate(items):
            if type(item) is not dict:
                raise Refusal(f"`{name}[{index}]` must be an object.")
        return items

    def remove(self, name: str) -> Any:
        """As `take`, for a field that the client writes itself."""
        self.unknown.pop(name, None)
        return self.body.pop(name, None)

    def limit(self, *names: str) -> None:
        """Take the token limit from the first of these fields that has one."""
        for name in reversed(names):
            if (value := self.remove(name)) is not None:
                try:
                    self.options["max_tokens"] = OPTIONS["max_tokens"].read(value)
                except ValueError as error:
                    raise Refusal(f"`{name}` {error}.") from None

    def copy_options(self, *names: str) -> None:
        """For the fields that are named and written as our options are."""
        for name in names:
            if name in self.unknown:
                self.option(name, self.unknown.pop(name))

    def option(self, name: str, value: Any, is_hint: bool = False) -> None:
        """A hint that we do not know is left out of a translation. Any other such value prevents one."""
        if value is None:
            return
        try:
            self.options[name] = OPTIONS[name].read(value)
        except (ValueError, InvalidRequestError) as error:
            if is_hint:
                self.lose(f"{name}={value!r:.40}")
            else:
                self.cannot_translate(f"{name} {error}")

    def output(self, schema: Any, name: Any = None) -> None:
        if type(schema) is not dict:
            return self.cannot_translate("the output's schema must be an object")
        try:
            titled = {**schema, "title": name} if type(name) is str and "title" not in schema else schema
            self.options["output"], is_checked = typed_output(titled)
        except InvalidRequestError as error:
            return self.cannot_translate(str(error))
        if not is_checked:
            message = (
                "the answer was checked only for being JSON: the schema is large, recursive or has patterns"
            )
            self._losses.append(Note("schema_not_checked", message))

    def function(self, spec: Any, schema_key: str) -> Tool | None:
        """A tool that the caller runs."""
        if type(spec) is not dict:
            self.cannot_translate("a tool with no function")
            return None
        self.lose_rest(spec, "a tool's ", schema_key, *_TOOL_KEYS)
        try:
            name, about, schema = spec.get("name", ""), spec.get("description"), spec.get(schema_key)
            return Tool(
                name, about or "", schema or {}, bool(spec.get("strict")), cache=read_cache_mark(spec)
            )
        except InvalidRequestError as error:
            self.cannot_translate(str(error))
            return None

    def provider_tool(self, spec: dict[str, Any]) -> HostedTool | None:
        """A tool of any other type. Those that several providers run have a translation."""
        with contextlib.suppress(InvalidRequestError):
            if (tool := read_hosted_tool(spec)) is not None:
                return tool
        self.cannot_translate(f"a tool of type {spec.get('type')!r:.60}")
        return None

    def tools(
        self, specs: Sequence[dict[str, Any]], read: Callable[["Reading", dict[str, Any]], Any]
    ) -> None:
        if tools := [tool for spec in specs if (tool := read(self, spec)) is not None]:
            self.option("tools", tools)

    def read(self, where: str, item: Any, read: Callable[[Any], list[ChatMessage]]) -> list[ChatMessage]:
        """The messages in one item of the history."""
        try:
            messages = read(item)
            for message in messages:
                check_message(message)
        except InvalidRequestError as error:
            self.untranslatable = self.untranslatable or f"{where}: {error}"[:300]
            # This is never sent. It stands for the item in estimates, and for hooks that only watch.
            return [ChatMessage("user", codec.to_text(item))]
        if self.hooks.guard_prompts and type(item) is dict:
            self._lose_unread(where, item)
        return messages

    def _lose_unread(self, where: str, item: dict[str, Any]) -> None:
        """Note the fields of a message and its blocks that a provider of this format would have been sent."""
        blocks = item.get("content")
        for block in [item, *(blocks if type(blocks) is list else ())]:
            for name, value in block.items() if type(block) is dict else ():
                is_read = (
                    name in _READ_KEYS
                    or (name == "citations" and type(value) is dict)
                    or (name == "refusal" and not block.get("content"))
                )
                if value and not is_read:
                    self.lose(f"`{name:.60}` in {where}")

    def add(self, messages: list[ChatMessage], turn_seals: Sequence[str] = ()) -> None:
        if turn_seals and messages and messages[-1].role == "assistant":
            messages[-1] = turn = seals.restore(messages[-1], turn_seals)
            self._issuers.update([r.issuer for part in turn.parts if (r := getattr(part, "replay", None))])
        self.messages += messages

    def cannot_translate(self, what: str) -> None:
        self.untranslatable = self.untranslatable or what[:300]
        self._unknown_wish = self._unknown_wish or what[:300]

    def lose(self, what: str) -> None:
        if len(self._losses) < 100:
            self._losses.append(Note("field_dropped", f"{what} was left out: it has no translation"))

    def lose_rest(self, fields: Mapping[str, Any], prefix: str, *known: str) -> None:
        for name, value in fields.items():
            if name not in known and value is not None:
                self.lose(f"{prefix}{name:.60}")

    def verbatim(
        self, format: str, headers: Mapping[str, str], size: int, records: list[Sequence[Attempt]]
    ) -> Verbatim:
        """Raises `Refusal` if the request needs something that the route's hooks could not check."""
        hooks = self.hooks
        unchecked = self.untranslatable if hooks.guard_prompts else hooks.guard_answers and self._unknown_wish
        if unchecked:
            message = f"The gateway's hooks cannot check this, so it cannot be used ({unchecked})."
            raise Refusal(message, code="unsupported")
        if hooks.guard_prompts:
            for name in sorted(headers.keys() - {"anthropic-version"}):
                self.lose(f"the header {name}")
            headers = {}
        return Verbatim(
            format,
            self.body,
            headers,
            size,
            self.messages,
            self.options,
            self.unknown,
            self._losses,
            self.untranslatable,
            frozenset(self._issuers),
            hooks.guard_prompts,
            hooks.guard_answers,
            records,
        )
