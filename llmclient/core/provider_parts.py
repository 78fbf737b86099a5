"""The work of a provider's own tools, from each wire format's shape to typed parts.

Replies and the histories that callers bring are both read here. A field of an unexpected type is taken as
missing, since these shapes keep growing and the whole item goes back to its issuer in any case.
"""

from collections.abc import Mapping
from typing import Any

from llmclient import codec
from llmclient.core.messages import ProviderPart, ProviderToolCall, ProviderToolResult, SearchResult

_NAMES = {
    "web_search": "google_search_web google_search nova_grounding search browser_search browser.search",
    "web_fetch": "url_context open_page find_in_page visit browser.open",
    "code_execution": "bash_code_execution text_editor_code_execution code_interpreter nova_code_interpreter "
    "python",
}
_PORTABLE = {own: name for name, owns in _NAMES.items() for own in owns.split()}


def portable_name(name: object) -> str:
    return _PORTABLE.get(str(name).lower(), str(name))


def text_of(value: object) -> str | None:
    """A string that is not empty, or None."""
    if not isinstance(value, str) or not value:
        return None
    return value if value.isascii() else codec.fix_surrogates(value)


def dict_of(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def dicts_of(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list | tuple) else []


def read_arguments(value: object) -> dict[str, Any]:
    """From a dict or from JSON text."""
    if not isinstance(value, str):
        return dict_of(value)
    try:
        return codec.decode(value or "{}", codec.OBJECT)
    except codec.MALFORMED:
        return {"input": value}


def read_results(items: object) -> tuple[SearchResult, ...]:
    """A list of pages or files, whose fields every vendor names in nearly the same way."""
    return tuple(
        [
            SearchResult(
                text_of(item.get("url") or item.get("uri")),
                text_of(item.get("title") or item.get("filename") or item.get("name")),
                text_of(item.get("snippet") or item.get("text") or item.get("content")),
            )
            for item in dicts_of(items)
        ]
    )


def _as_text(value: object) -> str:
    """Text blocks as their text, and any other value as JSON."""
    if not value or isinstance(value, str):
        return text_of(value) or ""
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    fields = dict_of(value)
    return text_of(fields.get("text") or fields.get("logs")) or codec.to_text(
        codec.fix_surrogates(fields.get("json", value))
    )


def from_anthropic(block: Mapping[str, Any]) -> ProviderPart | None:
    """A content block, or None if it is not one of a tool that Anthropic runs."""
    kind = str(block.get("type"))
    if kind.endswith("_tool_use"):
        name = "mcp" if kind == "mcp_tool_use" else portable_name(block.get("name"))
        arguments = dict_of(block.get("input"))
        if name == "mcp":
            arguments = {
                "server": block.get("server_name"),
                "name": block.get("name"),
                "arguments": arguments,
            }
        elif name.startswith("tool_search_tool"):
            name = "tool_search"
        return ProviderToolCall(str(block.get("id") or ""), name, arguments)
    if not kind.endswith("_tool_result"):
        return None
    call_id, name = str(block.get("tool_use_id") or ""), portable_name(kind.removesuffix("_tool_result"))
    fields = dict_of(content := block.get("content"))
    if code := fields.get("error_code"):
        said = ": ".join(filter(None, map(text_of, (code, fields.get("error_message")))))
        return ProviderToolResult(call_id, name, said, is_error=True)
    if name == "web_search":
        return ProviderToolResult(call_id, name, results=read_results(content))
    if name == "web_fetch":
        source = dict_of((page := dict_of(fields.get("content"))).get("source"))
        text = text_of(source.get("data")) if source.get("type") == "text" else None
        found = SearchResult(text_of(fields.get("url")), text_of(page.get("title")), text)
        return ProviderToolResult(call_id, name, results=(found,))
    if "return_code" in fields:
        output = "\n".join(filter(None, map(text_of, (fields.get("stdout"), fields.get("stderr")))))
        return ProviderToolResult(call_id, name, output, is_error=bool(fields["return_code"]))
    return ProviderToolResult(call_id, name, _as_text(content), is_error=block.get("is_error") is True)


def from_responses(
    item: Mapping[str, Any], place: int = 0
) -> tuple[ProviderToolCall, ProviderToolResult] | None:
    """One item holds both the call and its result. `place` tells apart the items that have no id."""
    output: object = None
    match kind := item.get("type"):
        case "web_search_call":
            action = dict_of(item.get("action"))
            name, found = portable_name(action.get("type") or "search"), action.get("sources")
            arguments = {key: value for key, value in action.items() if key not in ("type", "sources")}
            found = item.get("results") or found or ([action] if action.get("url") else None)
        case "file_search_call" | "search_results":  # The second is Perplexity's, as is `fetch_url_results`.
            name = "web_search" if kind == "search_results" else "file_search"
            arguments, found = {"queries": item.get("queries")}, item.get("results")
        case "fetch_url_results":
            name, found = "web_fetch", item.get("contents")
            arguments = {"urls": [page.get("url") for page in dicts_of(found)]}
        case "code_interpreter_call":
            name, arguments, found = "code_execution", {"code": item.get("code")}, None
            output = [each for each in dicts_of(item.get("outputs")) if each.get("logs")]
        case "mcp_call":
            name, found, output = "mcp", None, item.get("error") or item.get("output")
            arguments = {"server": item.get("server_label"), "name": item.get("name")}
            arguments["arguments"] = read_arguments(item.get("arguments"))
        case _:
            return None
    id = text_of(item.get("id")) or f"{name}_{place}"
    failed = item.get("status") in ("failed", "incomplete") or bool(item.get("error"))
    return (
        ProviderToolCall(id, name, {key: value for key, value in arguments.items() if value is not None}),
        ProviderToolResult(id, name, _as_text(output), read_results(found), failed),
    )


def from_gemini(part: Mapping[str, Any], last_id: str, new_id: str) -> ProviderPart | None:
    """Older models give no ids, so a call then takes `new_id` and a result takes `last_id`."""
    if fields := dict_of(part.get("executableCode")):
        return ProviderToolCall(
            text_of(fields.get("id")) or new_id, "code_execution", {"code": fields.get("code")}
        )
    if fields := dict_of(part.get("codeExecutionResult")):
        id, failed = text_of(fields.get("id")) or last_id, fields.get("outcome") != "OUTCOME_OK"
        return ProviderToolResult(id, "code_execution", _as_text(fields.get("output")), is_error=failed)
    if fields := dict_of(part.get("toolCall")):
        name = portable_name(fields.get("toolType")).lower()
        return ProviderToolCall(text_of(fields.get("id")) or new_id, name, dict_of(fields.get("args")))
    if fields := dict_of(part.get("toolResponse")):
        # The suggestions are a page of HTML for the application to show, and no finding.
        said = {
            key: value
            for key, value in dict_of(fields.get("response")).items()
            if key != "search_suggestions"
        }
        name = portable_name(fields.get("toolType")).lower()
        return ProviderToolResult(text_of(fields.get("id")) or last_id, name, _as_text(said))
    return None


def from_converse(block: Mapping[str, Any]) -> ProviderPart:
    """A `toolUse` block of type `server_tool_use`, or its `toolResult`."""
    if "toolUse" in block:
        call = block["toolUse"]
        return ProviderToolCall(
            str(call.get("toolUseId")), portable_name(call.get("name")), dict_of(call.get("input"))
        )
    result = block["toolResult"]
    name = portable_name(str(result.get("type") or "tool").removesuffix("_result"))
    text, failed = _as_text(result.get("content")), result.get("status") == "error"
    return ProviderToolResult(str(result.get("toolUseId")), name, text, is_error=failed)
