"""The caller's own search, for providers that cannot run a `WebSearch`."""

import functools
import inspect

from msgspec.structs import replace

from llmclient.core.provider_tools import WebSearch
from llmclient.core.tools import SearchOrTool, Tool, tool
from llmclient.errors import InvalidRequestError

_SETTINGS = ("allowed_domains", "blocked_domains", "location")


def with_fallback(search: WebSearch) -> SearchOrTool:
    """The search, and its fallback as a tool. Raises `InvalidRequestError` if that would ignore a filter."""
    given = search.fallback
    own = given if isinstance(given, Tool) else None
    function = given if own is None else own.function
    if function is None:
        raise InvalidRequestError("the fallback of WebSearch needs a function to run")
    parameters = inspect.signature(function).parameters
    for name in _SETTINGS[:2]:
        if getattr(search, name) and name not in parameters:
            raise InvalidRequestError(f"WebSearch has {name}, so its fallback needs a parameter of that name")
    # Bound, they are hidden from the model, which could otherwise widen the filter.
    if bound := {name: getattr(search, name) for name in _SETTINGS if name in parameters}:
        function = functools.partial(function, **bound)
    if own is None or bound:
        made = tool(function, name=search.name)
        own = (
            made
            if own is None
            else replace(own, function=function, parameters=made.parameters, signature=made.signature)
        )
    return SearchOrTool(
        search, replace(own, name=search.name, description=own.description or "Search the web.")
    )
