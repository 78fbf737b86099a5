"""OpenAI's Responses API."""

from tests.support.checkers.common import TOOL_NAME, in_range, is_arguments, openai_output

_INPUT = {"input_text", "input_image", "input_file", "input_audio"}


def problems(body, model):
    yield from in_range(body, "temperature", 2)
    if "stop" in body:
        yield "there is no stop field"
    if (wanted := body.get("text", {}).get("format", {})).get("type") == "json_schema":
        yield from openai_output(wanted)
    if any(
        tool["type"] == "code_interpreter" and "container" not in tool for tool in body.get("tools") or ()
    ):
        yield "the code interpreter needs a container"
    if isinstance(body["input"], str):
        return
    items = [{"type": "message", **item} for item in body["input"]]
    for item, after in zip(items, [*items[1:], None], strict=False):
        yield from _item(item, after, body)
    if not body.keys() & {"previous_response_id", "conversation"}:  # There the server holds the calls.
        yield from _pairs(items, model)


def _item(item, after, body):
    match item["type"]:
        case "message":
            allowed = {"output_text", "refusal"} if item["role"] == "assistant" else _INPUT
            if item["role"] not in ("system", "developer", "user", "assistant"):
                yield f"the unknown role {item['role']}"
            yield from _content(item["content"], allowed)
        case "function_call_output":
            yield from _content(item["output"], _INPUT)
        case "function_call":
            if not TOOL_NAME.fullmatch(item["name"]) or not 0 < len(item["call_id"]) <= 64:
                yield "a call has a malformed name or id"
            if not is_arguments(item["arguments"]):
                yield "a call's arguments must be an object, written as a string"
        case "web_search_call" | "code_interpreter_call" | "file_search_call":
            if not item.get("id"):
                yield "the call of a built-in tool needs its id"
        case "reasoning":
            if "summary" not in item:
                yield "reasoning needs a summary list"
            if body.get("store") is False and "id" in item and not item.get("encrypted_content"):
                yield "reasoning that was not stored needs its encrypted content"
            if after is None or after.get("role") in ("user", "system") or "output" in after["type"]:
                yield "reasoning needs the item that followed it"


def _content(content, allowed):
    for part in () if isinstance(content, str) else content:
        if part["type"] not in allowed:
            yield f"{part['type']} cannot stand here"
        if part["type"] == "input_file" and "file_data" in part and "filename" not in part:
            yield "a file's data needs a name"
        if part.get("file_data", "").startswith("data:audio") or part.get("file_url", "").endswith(".mp3"):
            yield "audio is not a file part"


def _pairs(items, model):
    waiting = []
    for item in items:
        if item["type"] == "function_call":
            if item["call_id"] in waiting:
                yield f"the call id {item['call_id']!r} is repeated"
            waiting.append(item["call_id"])
        elif item["type"] == "function_call_output":
            if item["call_id"] in waiting:
                waiting.remove(item["call_id"])
            else:
                yield f"the result {item['call_id']!r} has no call"
        elif waiting and item["type"] == "message" and model.startswith("deepseek-"):
            yield "DeepSeek takes no message between a call and its result"
    if waiting:
        yield f"the calls {waiting} have no result"
