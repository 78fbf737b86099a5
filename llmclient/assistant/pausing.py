"""Finding, from a history alone, the calls that wait for a decision."""

from collections.abc import Mapping

from msgspec.structs import replace

from llmclient import codec
from llmclient.assistant.values import Decision, Denied
from llmclient.core.messages import ChatMessage, ToolCall, ToolResult
from llmclient.errors import InvalidRequestError


class CallIds:
    """Some servers give one id to many calls. A decision that is sent again must not approve a later one."""

    def __init__(self, history: list[ChatMessage]) -> None:
        self.used = {call.id for message in history for call in message.tool_calls}

    def unique(self, call: ToolCall) -> ToolCall:
        if call.id not in self.used:
            return call
        # Nine letters and digits suit every provider.
        return replace(call, id=codec.digest(call.id, len(self.used))[:9])

    def admit(self, message: ChatMessage) -> ChatMessage:
        """A new turn, in which no call has the id of an earlier one."""
        if any(call.id in self.used for call in message.tool_calls):
            parts = [self.unique(part) if isinstance(part, ToolCall) else part for part in message.parts]
            message = replace(message, content=tuple(parts))
        self.used.update(call.id for call in message.tool_calls)
        return message


def unanswered_calls(history: list[ChatMessage]) -> list[ToolCall]:
    """Those of the last assistant turn that have no result."""
    answered: set[str] = set()
    for message in reversed(history):
        if message.role == "assistant":
            return [call for call in message.tool_calls if call.id not in answered]
        if message.role == "tool":
            answered.update(part.call_id for part in message.parts if isinstance(part, ToolResult))
    return []


def check_decisions(decisions: Mapping[str, Decision], ids: CallIds) -> None:
    """A decision on a call that has its result is allowed, and ignored: a retry sends it again."""
    for call_id, decision in decisions.items():
        if call_id not in ids.used:
            raise InvalidRequestError(f"decisions names the call {call_id!r}, which is not in the history")
        if not isinstance(decision, bool | Denied | ToolResult):
            raise InvalidRequestError(
                f"the decision on {call_id!r} must be True, Denied(...) or ToolResult(...), "
                f"not {type(decision).__name__}"
            )


def result_of(decision: Decision, call: ToolCall) -> ToolResult | None:
    """The result that a decision stands for, or None if it says to run the tool."""
    if decision is True:
        return None
    if isinstance(decision, ToolResult):
        return ToolResult(call.id, decision.content, decision.is_error, decision.cache)
    reason = f" Reason: {decision.reason}" if isinstance(decision, Denied) and decision.reason else ""
    return ToolResult(call.id, f"The call was denied, and did not run.{reason}", is_error=True)
