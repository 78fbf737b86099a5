"""The API reference: each public name's signature and docstring, by topic."""

import ast
import builtins
import copy
import re

from docs.generator.source import FUNCTIONS, ROOT, exports, find, name_of, path

MODULES = ("llmclient", "llmclient.testing", "llmclient.sse", "llmclient.state.redis")
# A heading, the page that explains it, and its names.
TOPICS = [
    ("Clients", "calling.md", "LlmClient Options Stream Bulk BulkResult SyncLlmClient SyncStream"),
    ("Hooks and the cache", "hooks.md", "Call ResponseCache"),
    (
        "Messages",
        "history.md",
        "Prompt ChatMessage Part Text Media Reasoning ToolCall ToolResult to_messages to_openai "
        "dump_messages load_messages merge_system_messages split_system_and_conversation "
        "format_history_as_prompt",
    ),
    (
        "Results",
        "calling.md#responses",
        "Response Usage TokenLogprob Attempt Note Preview Check "
        "Embeddings Reranking RankedDocument ModelInfo",
    ),
    (
        "Events",
        "calling.md#streams",
        "Event TextEvent ReasoningEvent ToolCallEvent PartialEvent CustomEvent RestartEvent DoneEvent",
    ),
    (
        "Adapters",
        "providers.md",
        "provider Anthropic OpenAIChat OpenAIResponses Gemini Ollama Bedrock Quirks Vendor",
    ),
    (
        "Writing an adapter",
        "providers.md#writing-an-adapter",
        "Provider Request Decoder Engine HttpRequest HttpReply",
    ),
    ("The chain", "failures.md", "Timeouts Breaker Limits Pool Health MemoryState SqliteState RedisState"),
    ("Tenants and cost", "tenants.md", "Tenant Budget Spend TenantDirectory Price"),
    ("Tools", "tools.md", "tool Tool ToolContext ToolError Approved Denied mcp_tools"),
    (
        "Assistants",
        "assistant.md",
        "Assistant ReplyOptions Reply PromptSize ReplyStream ReplyEvent ToolProgressEvent "
        "InputRequiredEvent SyncAssistant SyncReplyStream SkillLibrary MemoryDirectory",
    ),
    ("Browsers", "web.md", "to_sse SseStream public_error PublicError"),
    ("OpenTelemetry", "telemetry.md", "Telemetry"),
    ("Fakes", "testing.md", "FakeProvider Entry Finish FakeRequest ScriptExhausted"),
    (
        "Errors",
        "errors.md",
        "LlmError ConfigurationError InvalidRequestError ClientClosedError UnknownTenantError "
        "BudgetExceededError OutputValidationError ProviderError AuthenticationError BillingError "
        "RateLimitError UnavailableError ProviderTimeoutError BadRequestError UnsupportedError "
        "ForbiddenHostError ContextLengthError ModelNotFoundError InvalidResponseError "
        "RejectedResponseError AllProvidersFailedError StreamInterruptedError",
    ),
]
# Not exported, but the signatures above are unclear without them.
SUPPORTING = {
    "Providers": "targets.pool",
    "ProviderOptions": "providers.base",
    "Key": "core.secrets",
    "Settings": "core.settings",
    "EmbedOptions": "calls.lookup",
    "RerankOptions": "calls.lookup",
    "ListOptions": "calls.lookup",
    "Prices": "core.prices",
    "ToolLike": "core.tools",
    "Skill": "assistant.skills",
    "Draft": "providers.draft",
}
# Members that only the library uses, such as the constructor of what a call returns.
INTERNAL = {
    "Stream": "__init__",
    "Bulk": "__init__",
    "SyncStream": "__init__",
    "ReplyStream": "__init__",
    "SyncReplyStream": "__init__",
    "ResponseCache": "get put",
    "SseStream": "__init__",
    "Gemini": "resource",
    "Bedrock": "build_endpoint endpoint_at is_token",
    "Provider": "authorizer missing checked_authorizer located",
    "MemoryState": "knows_of_trouble objection admit learn",
    "RedisState": "standing",
    "FakeProvider": "engine",
    "Tool": "signature summary",
}
INTRODUCTION = """\
<!-- fmt:off -->

# API reference

Import each name from `llmclient`, unless its entry names another module. A value takes its fields
as arguments, and `**options: Unpack[X]` stands for the keywords that `X` lists. Overloads are left out:
`output=T` gives a `Response[T]`.
"""
WIDTH = 110
_LISTED = {name for *_, names in TOPICS for name in names.split()}
_ARGUMENT = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def page():
    homes = {name: module for module in reversed(MODULES) for name in exports(module)}
    homes["RedisState"] = "llmclient"  # Exported, though not in `__all__`.
    if odd := homes.keys() ^ _LISTED:
        raise SystemExit(f"TOPICS in {__file__} and the public names differ in {sorted(odd)}")
    rows, sections = ["| Topic | Names |", "|---|---|"], []
    for title, guide, names in TOPICS:
        rows.append(f"| {title} | {', '.join(_link(name) for name in names.split())} |")
        sections += [f"## {title}", f"The guide is [{guide.partition('#')[0]}]({guide})."]
        sections += [_entry(homes[name], name) for name in names.split()]
    rows.append(f"| Types in signatures | {', '.join(map(_link, SUPPORTING))} |")
    sections += ["## Types in signatures", "These are not exported, and a program seldom needs to name them."]
    sections += [_entry(f"llmclient.{module}", name) for name, module in SUPPORTING.items()]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(rows), *sections]) + "\n"


def _link(name):
    return f"[`{name}`](#{_title(name).lower().replace(' ', '-')})"


def _title(name):
    """`provider` and `Provider` would otherwise share an anchor."""
    return f"{name} function" if name in ("provider", "tool") else name


def _entry(module, name):
    found = find(module, name)
    if not found.docstring:
        raise SystemExit(f"{found.module}.{name} has no docstring")
    node = found.node
    if isinstance(node, ast.ClassDef):
        code = _class(found)
    elif isinstance(node, FUNCTIONS):
        code = [*_decorators(node), _signature(node, found.module)]
    else:
        code = [f"{name} = {_type(node.value)}"]
    where = "" if module == "llmclient" else f"In `{module}`. "
    source = f"{where}[Source](../{path(found.module).relative_to(ROOT).as_posix()})"
    # `py`, since the docs test runs every `python` block.
    block = "\n".join(["```py", *code, "```"])
    return "\n\n".join([f"### {_title(name)}", _prose(found.docstring), block, source])


def _prose(docstring):
    text, _, arguments = docstring.partition("\n\nArgs:\n")
    rows = [f"| `{name}` | {' '.join(said.split())} |" for name, said in _ARGUMENT.findall(arguments)]
    return "\n".join([text, "", "| Argument | Meaning |", "|---|---|", *rows]) if rows else text


def _class(found):
    """A stub: the fields, the properties, and each method that has a docstring."""
    node = found.node
    lineage = _lineage(found)
    bases = dict.fromkeys(_code(base) for owner in lineage for base in owner.node.bases)
    bases = [base for base in bases if _is_shown(base)]
    members = {}
    for owner in lineage:
        for member in owner.node.body:
            name = name_of(member)
            is_format_data = "Provider" in bases and name.startswith("format")
            if is_format_data or name in INTERNAL.get(node.name, "").split():
                continue
            if isinstance(member, ast.AnnAssign) and not name.startswith("_"):
                member = _without_declaration(member)
                members[name] = f"    {_code(member)}  {owner.comment(member)}".rstrip()
            elif isinstance(member, FUNCTIONS) and _is_public(member):
                members[name] = "\n" + _method(member, owner.module)
    head = f"class {node.name}({', '.join(bases)}):" if bases else f"class {node.name}:"
    body = "\n".join(sorted(members.values(), key=lambda text: text.startswith("\n")))  # Fields go first.
    return [head, body.lstrip("\n")] if members else [f"{head} ..."]


def _without_declaration(field):
    """An option's type, without the `Option` that it is annotated with."""
    if not _code(field.annotation).startswith("Annotated["):
        return field
    plain = copy.copy(field)
    plain.annotation = field.annotation.slice.elts[0]
    return plain


def _is_shown(base):
    return base.partition("[")[0] in {*_LISTED, *vars(builtins), "Generic", "Protocol"}


def _lineage(found):
    """The class, after the bases that have no entry of their own."""
    hidden = [base for base in found.bases() if not _is_shown(base.node.name)]
    return [*(owner for base in hidden for owner in _lineage(base)), found]


def _is_public(method):
    if method.name in ("__init__", "__aenter__", "__enter__", "__anext__", "__next__"):
        return True
    is_property = "property" in map(_code, method.decorator_list)
    return not method.name.startswith("_") and (is_property or ast.get_docstring(method))


def _method(node, module):
    lines = [*_decorators(node, "    "), _signature(node, module, "    ")]
    if docstring := ast.get_docstring(node):
        lines[-1] = lines[-1].removesuffix(" ...")
        lines += [f"        {line}".rstrip() for line in f'"""{docstring}"""'.splitlines()]
    return "\n".join(lines)


def _decorators(node, indent=""):
    return [f"{indent}@{name}" for name in map(_code, node.decorator_list) if not name.startswith("_")]


def _signature(node, module, indent=""):
    given = node.args
    plain = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(plain) - len(given.defaults)) + given.defaults
    parts = [_parameter(module, *pair) for pair in zip(plain, defaults, strict=True)]
    if given.posonlyargs:
        parts.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs:
        parts.append("*" + (_parameter(module, given.vararg) if given.vararg else ""))
    parts += [_parameter(module, *pair) for pair in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    if given.kwarg:
        parts.append("**" + _parameter(module, given.kwarg))
    start = f"{indent}{'async ' * isinstance(node, ast.AsyncFunctionDef)}def {node.name}("
    end = f") -> {_type(node.returns)}: ..."
    if len(line := start + ", ".join(parts) + end) <= WIDTH:
        return line
    return "\n".join([start, *(f"{indent}    {part}," for part in parts), indent + end])


def _parameter(module, argument, default=None):
    if isinstance(default, ast.Name) and default.id.startswith("_"):  # A private constant: show its value.
        default = find(module, default.id).node.value
    annotation = f": {_type(argument.annotation)}" if argument.annotation else ""
    return argument.arg + annotation + (f" = {_code(default)}" if default else "")


def _type(node):
    """Without the quotes of a forward reference."""
    return _code(node).strip('"')


def _code(node):
    return ast.unparse(node).replace("'", '"')
