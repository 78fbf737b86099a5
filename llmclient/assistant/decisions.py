"""The calls of a history that wait for a decision, and what each decision stands for."""

from collections.abc import Mapping

from msgspec.structs import replace

from llmclient import codec
from llmclient.assistant.results import failure
from llmclient.assistant.values import Approved, Decision, Denied
from llmclient.core.messages import ChatMessage, Text, ToolCall, ToolResult, is_blank
from llmclient.errors import InvalidRequestError


class CallIds:
    """Keeps call ids unique within a conversation.

    Some servers give the same id to many calls, and a decision that is sent again must not approve a later
    call.
    """

    def __init__(self, history: list[ChatMessage]) -> None:
        self.used = {call.id for message in history for call in message.tool_calls}

    def unique(self, call: ToolCall) -> ToolCall:
        if call.id not in self.used:
            return call
        # Nine letters and digits suit every provider.
        return replace(call, id=codec.digest(call.id, len(self.used))[:9])

    def register(self, message: ChatMessage) -> ChatMessage:
        """Record a new turn's call ids, and return the turn with any reused id replaced."""
        if any(call.id in self.used for call in message.tool_calls):
            parts = [self.unique(part) if isinstance(part, ToolCall) else part for part in message.parts]
            message = replace(message, content=tuple(parts))
        self.used.update(call.id for call in message.tool_calls)
        return message


def unanswered_calls(history: list[ChatMessage]) -> list[ToolCall]:
    """The calls of the last assistant turn that have no result."""
    answered: set[str] = set()
    for message in reversed(history):
        if message.role == "assistant":
            return [call for call in message.tool_calls if call.id not in answered]
        if message.role == "tool":
            answered.update(part.call_id for part in message.parts if isinstance(part, ToolResult))
    return []


def is_users_turn(message: ChatMessage) -> bool:
    """Whether the user says something here. A blank turn is never sent, so it does not count."""
    if message.role != "user":
        return False
    if isinstance(message.content, str):
        return not is_blank(message.content)
    return any(not (isinstance(part, Text) and is_blank(part.text)) for part in message.parts)


def user_spoke_last(history: list[ChatMessage]) -> bool:
    """Whether a user's turn follows the last assistant turn."""
    for message in reversed(history):
        if message.role == "assistant" or is_users_turn(message):
            return message.role == "user"
    return False


def check_decisions(decisions: Mapping[str, Decision], ids: CallIds) -> None:
    """Raise `InvalidRequestError` for a decision of the wrong type, or on an unknown call.

    A decision on a call that already has its result is allowed and ignored, because a retry sends it again.
    """
    for call_id, decision in decisions.items():
        if call_id not in ids.used:
            raise InvalidRequestError(f"decisions names the call {call_id!r}, which is not in the history")
        if not isinstance(decision, Decision):
            raise InvalidRequestError(
                f"the decision on {call_id!r} must be True, Denied(...), Approved(...) or ToolResult(...), "
                f"not {type(decision).__name__}"
            )


def decided_result(decision: Decision, call: ToolCall) -> ToolResult | None:
    """The result that a decision stands for, or None if it says to run the tool."""
    if decision is True or isinstance(decision, Approved):
        return None
    if isinstance(decision, ToolResult):
        return ToolResult(call.id, decision.content, decision.is_error, decision.cache)
    reason = f" Reason: {decision.reason}" if isinstance(decision, Denied) and decision.reason else ""
    return failure(call, f"The call was denied, and did not run.{reason}")


def edited_call(decision: Decision, call: ToolCall) -> ToolCall:
    """The call with the approver's arguments, or the same call if the decision changes none.

    Raises `InvalidRequestError` if they are not a JSON object.
    """
    if not isinstance(decision, Approved) or decision.arguments is None:
        return call
    from pydantic_core import to_jsonable_python

    try:
        text = codec.to_text(to_jsonable_python(dict(decision.arguments), inf_nan_mode="strings"))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the approved arguments of {call.id!r} are not JSON: {error}") from None
    edited = ToolCall.parse(call.id, call.name, text)
    return call if edited.arguments_json == call.arguments_json else edited
