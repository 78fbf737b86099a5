"""What people write out of habit from other clients, and how it is spelt here."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The default of a call's first argument. If it had none, Python would refuse `generate(messages=...)` for the
# missing argument, before we could say what to write.
REQUIRED: Any = type("Required", (), {"__repr__": lambda self: "..."})()


def _each(names: str, advice: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), advice)


_RENAMED = {
    **_each("max_completion_tokens max_output_tokens max_new_tokens num_predict", "max_tokens"),
    **_each("reasoning_effort thinking thinking_config think", "reasoning"),
    **_each("response_format response_model response_schema text_format output_type format", "output"),
    **_each("instructions system_instruction system_prompt", "system"),
    "stop_sequences": "stop",
    "random_seed": "seed",
    "functions": "tools",
    "function_call": "tool_choice",
    "request_timeout": "timeout",
}
_ON_PROVIDER = {
    **_each("api_base base_url openai_api_base azure_endpoint host", "base_url"),
    **_each("api_key openai_api_key anthropic_api_key google_api_key", "api_key"),
    "default_headers": "headers",
    "api_version": "api_version",
}
_ANYWHERE = {
    **{
        slip: f"it belongs to a provider: provider('vendor:model', {ours}=...)"
        for slip, ours in _ON_PROVIDER.items()
    },
    **_each("fallbacks model_list", "give the client a chain: LlmClient(['vendor:model', 'vendor:backup'])"),
    "drop_params": "leave it out: what a provider does not take is always left out, with a note",
    "custom_llm_provider": "the vendor goes before the model, as in 'vendor:model'",
    "caching": "give the client response_cache=ResponseCache(path)",
    **_each("callbacks success_callback failure_callback guardrails", "give the client hooks=[...]"),
    "mock_response": "use llmclient.testing.FakeProvider",
}

IN_A_CALL = {
    **_ANYWHERE,
    **{slip: f"pass {ours}=" for slip, ours in _RENAMED.items()},
    **_each("messages input contents", "pass it as the first argument, with no keyword"),
    **_each("retries breaker on_attempt prices state hooks", "it belongs to the client"),
    **_each("max_retries num_retries", "it belongs to the client, as retries="),
    **_each("config generation_config options model_kwargs", "pass each setting as a keyword of its own"),
    **_each("n candidate_count", "a call has one answer; for several, call generate_many"),
    **_each("logit_bias user store", "a vendor's own field goes in extra_body={'provider name': {...}}"),
    "stream": "call generate_stream",
    "stream_options": "leave it out: a stream always reports its usage",
    "encoding_format": "leave it out: vectors are always lists of floats",
    "extra_headers": "pass headers={'provider name': {...}}",
    "model": "give it to a call that asks a model, or name it in the provider, as in 'vendor:model'",
}
IN_THE_CLIENT = {
    **_ANYWHERE,
    **{slip: f"pass defaults={{{ours!r}: ...}}" for slip, ours in _RENAMED.items()},
    **{
        name: f"pass defaults={{{name!r}: ...}}"
        for name in "system max_tokens temperature top_p top_k stop seed tools reasoning tenant".split()
    },
    **_each("model model_name provider", "pass it first, with its vendor: LlmClient('vendor:model')"),
    **_each("max_retries num_retries", "pass retries="),
    **_each("headers extra_headers", _ANYWHERE["default_headers"]),
    "request_timeout": "pass timeout=",
}
IN_A_PROVIDER = {
    **{slip: advice for slip, advice in IN_THE_CLIENT.items() if advice.startswith("pass defaults")},
    **{slip: f"pass {ours}=" for slip, ours in _ON_PROVIDER.items() if slip != ours},
    **_each("retries max_retries num_retries", "it belongs to the client, as retries="),
    **_each("timeout request_timeout", "pass defaults={'timeout': ...}"),
    "extra_headers": "pass headers=",
}

# LiteLLM's and LangChain's names for vendors, where ours differ.
VENDOR_NAMES = {
    **_each("vertex_ai google_vertexai", "vertex"),
    "google_genai": "gemini",
    "azure_openai": "azure",
    "bedrock_converse": "bedrock",
    "ollama_chat": "ollama",
    "hosted_vllm": "vllm",
    "lm_studio": "lmstudio",
    "together_ai": "together",
    "fireworks_ai": "fireworks",
    "mistralai": "mistral",
}


def explains(slips: Mapping[str, str]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a constructor answer these keywords with a `TypeError` that says what to write."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            if found := [f"unknown argument {name!r}; {slips[name]}" for name in keywords if name in slips]:
                raise TypeError(". ".join(found))
            return function(*arguments, **keywords)

        return checked

    return decorate


class NotAwaited:
    """The base of a stream, which other clients await before they read it."""

    if not TYPE_CHECKING:  # A type checker must go on refusing the `await`.

        def __await__(self):
            raise TypeError(
                "a stream is not awaited: write `async with client.generate_stream(...) as stream`, "
                "or plain `with` for the blocking client. For a whole answer, call generate"
            )
