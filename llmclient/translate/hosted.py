"""Tools that the provider runs: how each provider spells them, and fitting a call's tools to that.

The `hosted_tools` quirk has a form for each tool that an endpoint can run. Every key of a form is optional.

| Key | Holds |
|---|---|
| `spec` | The tool's entry in `tools`. A model that searches unasked has none |
| `body` | What the tool adds to the request besides |
| `fields` | The path of each setting in the spec, or in the body if it starts with `/`. Dots nest |
| `with` | What a setting adds to the spec besides |
| `blocked_prefix` | What marks a blocked domain, where one list holds both kinds |
| `choice` | The `tool_choice` field that forces this tool |
| `within` | The other tool that does this one's work |
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from llmclient.core.provider_tools import HostedTool, PortableTool, ProviderTool, WebSearch
from llmclient.core.settings import merge
from llmclient.core.tools import AnyTool, SearchOrTool, Tool
from llmclient.translate.request import Request, unsupported

Form: TypeAlias = dict[str, Any]

BUDGET_USES = 5  # The searches that a budget reserves for, when the caller sets no limit.
_DOMAINS = ("allowed_domains", "blocked_domains")


def _place(path: str, parts: str = "city region country timezone") -> dict[str, str]:
    return {part: f"{path}.{part}" for part in parts.split()}


_APPROXIMATE = {"location": {"user_location": {"type": "approximate"}}}


def claude_tools(**versions: str) -> dict[str, Form]:
    """The tools of these names, in these versions."""
    forms: dict[str, Form] = {}
    for name, version in versions.items():
        spec: dict[str, Any] = {"type": f"{name}_{version}", "name": name}
        fields = {setting: setting for setting in (*_DOMAINS, "max_uses")} | _place("user_location")
        if name != "code_execution" and version >= "20260209":
            spec["allowed_callers"] = ["direct"]  # Or it would run code that nobody asked for, to filter.
        forms[name] = {"spec": spec, "fields": fields, "with": _APPROXIMATE}
        forms[name]["choice"] = {"type": "tool", "name": name}
    return forms


CLAUDE_TOOLS = claude_tools(web_search="20250305", web_fetch="20250910", code_execution="20250825")
NEWER_CLAUDE_TOOLS = claude_tools(web_search="20260318", web_fetch="20260318", code_execution="20260120")
OPENAI_TOOLS: dict[str, Form] = {
    "web_search": {
        "spec": {"type": "web_search"},
        "body": {"include": ["web_search_call.action.sources"]},
        "fields": {"allowed_domains": "filters.allowed_domains", "max_uses": "/max_tool_calls"}
        | _place("user_location"),
        "with": _APPROXIMATE,
        "choice": {"type": "web_search"},
    },
    "code_execution": {
        "spec": {"type": "code_interpreter", "container": {"type": "auto"}},
        "body": {"include": ["code_interpreter_call.outputs"]},
        "choice": {"type": "code_interpreter"},
    },
}
OPENS_PAGES: dict[str, Form] = {"web_fetch": {"within": "web_search"}}
OPENAI_SEARCH_MODEL: dict[str, Form] = {
    "web_search": {
        "body": {"web_search_options": {}},
        "fields": _place("/web_search_options.user_location.approximate"),
        "with": {"location": {"/web_search_options": {"user_location": {"type": "approximate"}}}},
    }
}
BARE_SEARCH: dict[str, Form] = {"web_search": {"spec": {"type": "web_search"}}}
XAI_TOOLS: dict[str, Form] = {
    "web_search": {
        "spec": {"type": "web_search"},
        "fields": {
            "allowed_domains": "filters.allowed_domains",
            "blocked_domains": "filters.excluded_domains",
        },
    },
    "code_execution": {"spec": {"type": "code_interpreter"}},
}
PERPLEXITY_TOOLS: dict[str, Form] = {
    "web_search": {
        "spec": {"type": "web_search"},
        "fields": dict.fromkeys(_DOMAINS, "filters.search_domain_filter")
        | _place("user_location", "city region country"),
        "blocked_prefix": "-",
    },
    "web_fetch": {"spec": {"type": "fetch_url"}},
}
SONAR_SEARCH: dict[str, Form] = {
    "web_search": {
        "fields": dict.fromkeys(_DOMAINS, "/search_domain_filter")
        | _place("/web_search_options.user_location", "city region country"),
        "blocked_prefix": "-",
    }
}
OPENROUTER_TOOLS: dict[str, Form] = {
    "web_search": {
        "spec": {"type": "openrouter:web_search"},
        "fields": {
            "allowed_domains": "parameters.allowed_domains",
            "blocked_domains": "parameters.excluded_domains",
            "max_uses": "parameters.max_uses",
            **_place("parameters.user_location"),
        },
        # Left to choose, it may use a model's own search, and some of those ignore a filter.
        "with": {
            **{name: {"parameters": {"engine": "exa"}} for name in _DOMAINS},
            "location": {"parameters": _APPROXIMATE["location"]},
        },
    },
    "web_fetch": {
        "spec": {"type": "openrouter:web_fetch"},
        "fields": {name: f"parameters.{name}" for name in (*_DOMAINS, "max_uses")},
    },
}
GROQ_COMPOUND: dict[str, Form] = {
    "web_search": {
        "fields": {
            "allowed_domains": "/search_settings.include_domains",
            "blocked_domains": "/search_settings.exclude_domains",
        }
    },
    "web_fetch": {},
    "code_execution": {},
}
GROQ_TOOLS: dict[str, Form] = {
    "web_search": {"spec": {"type": "browser_search"}},
    "code_execution": {"spec": {"type": "code_interpreter"}},
    **OPENS_PAGES,
}
NOVA_SEARCH: dict[str, Form] = {"web_search": {"spec": {"systemTool": {"name": "nova_grounding"}}}}
NOVA_CODE: dict[str, Form] = {"code_execution": {"spec": {"systemTool": {"name": "nova_code_interpreter"}}}}
SHOWS_TOOL_CALLS = {"toolConfig": {"includeServerSideToolInvocations": True}}


def gemini_tools(body: Mapping[str, Any], **search_fields: str) -> dict[str, Form]:
    return {
        "web_search": {"spec": {"googleSearch": {}}, "body": body, "fields": search_fields},
        "web_fetch": {"spec": {"urlContext": {}}, "body": body},
        "code_execution": {"spec": {"codeExecution": {}}, "body": body},
    }


def fit_hosted_tools(request: Request, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put the provider's own tools in the request, and give the settings with only the caller's.

    Raises `UnsupportedError` if the provider cannot run one of them as it was asked for.
    """
    tools: Sequence[AnyTool] = settings["tools"]
    functions = [tool for tool in tools if isinstance(tool, Tool)]
    if len(functions) == len(tools):
        return settings
    choice = settings.get("tool_choice")
    if choice != "none":  # Few formats can forbid these tools, and all can leave them out.
        hosted = _choose(request, [tool for tool in tools if not isinstance(tool, Tool)], functions)
        _spell(request, hosted, has_budget=settings.get("allowance") is not None)
        choice = _fit_choice(request, choice, bool(functions))
    return {**settings, "tools": tuple(functions), "tool_choice": choice}


def _choose(
    request: Request, tools: list[HostedTool | SearchOrTool], functions: list[Tool]
) -> list[HostedTool]:
    """One tool of each name that this provider runs. A search's fallback is added to `functions`."""
    formats = (request.format, *request.quirks["hosted_formats"].split())
    hosted: list[HostedTool] = [t for t in tools if isinstance(t, ProviderTool) and t.format in formats]
    spelled = {tool.name for tool in hosted}
    portable = {t.name: t for t in tools if not isinstance(t, ProviderTool) and t.name not in spelled}
    for tool in tools:
        if isinstance(tool, ProviderTool) and tool.name not in spelled and tool.name not in portable:
            raise unsupported(f"the tool {tool.name!r}, which is written for the {tool.format} format")
    is_mixed = bool(functions) and not request.quirks["mixes_tools"]
    if isinstance(search := portable.get(WebSearch.name), SearchOrTool) and (
        why := _obstacle(request, search.search, {}) or (is_mixed and "web_search beside other tools")
    ):
        request.note("search_fallback", f"the fallback was offered: this provider cannot take {why}")
        functions.append(search.tool)
        del portable[search.name]
    wanted = {
        name: tool.search if isinstance(tool, SearchOrTool) else tool for name, tool in portable.items()
    }
    for tool in wanted.values():
        if obstacle := _obstacle(request, tool, wanted):
            raise unsupported(obstacle)
    hosted += wanted.values()
    if hosted and functions and not request.quirks["mixes_tools"]:
        raise unsupported(f"{hosted[0].name} beside the caller's own tools")
    return hosted


def _obstacle(request: Request, tool: PortableTool, others: Mapping[str, PortableTool]) -> str | None:
    """What the provider cannot take, if it cannot run this tool."""
    form = request.quirks["hosted_tools"].get(tool.name)
    if form is None:
        return f"the tool {tool.name}"
    host = others.get(form.get("within", ""))
    if "within" in form and host is None:
        return f"{tool.name} without {form['within']}"
    for name in _DOMAINS:
        domains = getattr(tool, name, None)
        if domains and name not in form.get("fields", ()) and domains != getattr(host, name, None):
            return f"{name} for {tool.name}"
    return None


def _spell(request: Request, tools: list[HostedTool], has_budget: bool) -> None:
    specs: list[Mapping[str, Any]] = []
    for at, tool in enumerate(tools):
        if isinstance(tool, ProviderTool):
            specs.append(tool.spec)
            request.tool_body = merge(request.tool_body, tool.body)
            continue
        form = request.quirks["hosted_tools"][tool.name]
        fields = dict(form.get("fields", {}))
        if fields.get("max_uses", "").startswith("/") and any(
            other.name == "code_execution" for other in tools
        ):
            del fields["max_uses"]  # It would count the runs of code too.
        if has_budget and isinstance(tool, WebSearch) and tool.max_uses is None and "max_uses" in fields:
            tools[at] = tool = replace(tool, max_uses=BUDGET_USES)
            request.note("max_uses_set", f"max_uses was set to {BUDGET_USES}, to keep to the budget")
        written = _with_settings(request, tool, form, fields)
        if "spec" in form:
            specs.append({key: value for key, value in written.items() if not key.startswith("/")})
        beside = {key[1:]: value for key, value in written.items() if key.startswith("/")}
        request.tool_body = merge(request.tool_body, merge(form.get("body", {}), beside))
    request.hosted_tools, request.tool_specs = tuple(tools), tuple(specs)


def _with_settings(
    request: Request, tool: PortableTool, form: Mapping[str, Any], fields: Mapping[str, str]
) -> dict[str, Any]:
    """The tool's spec. Its keys that start with `/` belong in the body."""
    written, extras = dict(form.get("spec", {})), form.get("with", {})
    place = msgspec.to_builtins(getattr(tool, "location", None)) or {}
    for name, value in (
        {name: getattr(tool, name, None) for name in (*_DOMAINS, "max_uses")} | place
    ).items():
        if value is None or (name in _DOMAINS and "within" in form):
            continue
        if name not in fields:
            request.note("setting_dropped", f"the {name} of {tool.name} was left out: it is not taken here")
            continue
        if name in _DOMAINS:
            prefix = form.get("blocked_prefix", "") if name == "blocked_domains" else ""
            value = [prefix + domain for domain in value]
        nested: Any = value
        for key in reversed(fields[name].split(".")):
            nested = {key: nested}
        written = merge(merge(written, extras.get("location" if name in place else name, {})), nested)
    return written


def _fit_choice(request: Request, choice: str | None, has_functions: bool) -> str | None:
    """What is left of `tool_choice` for the caller's own tools."""
    names = [tool.name for tool in request.hosted_tools]
    if choice not in names and (has_functions or choice != "required"):
        return choice
    quirks = request.quirks
    forced = quirks["hosted_tools"].get(choice if choice in names else names[0], {}).get("choice")
    rule = quirks["tool_choice"]
    can_force = rule == "yes" or (rule == "unforced_while_reasoning" and not request.is_reasoning)
    if forced and can_force and (choice in names or len(names) == 1):
        request.tool_body = merge(request.tool_body, {"tool_choice": forced})
        return None
    request.note("setting_dropped", "tool_choice was left out: this model cannot be made to run that tool")
    return None


def most_searches(request: Request) -> int:
    """The searches that a budget reserves for."""
    for tool in request.hosted_tools:
        if tool.name.startswith(WebSearch.name) or tool.name in ("googleSearch", "openrouter:web_search"):
            limit = (
                tool.spec.get("max_uses") if isinstance(tool, ProviderTool) else getattr(tool, "max_uses", 0)
            )
            return 1 if request.quirks["searches_billed_once"] else limit or BUDGET_USES
    return 0
