"""The client."""

import contextlib
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from llmclient import runtime
from llmclient.calls.diagnostics import CHECK, Health, OperationName, check_all, health_of
from llmclient.calls.dispatch import Dispatcher, complete_chat
from llmclient.calls.hooks import Hooks
from llmclient.calls.lookup import (
    COUNT_TOKENS,
    LIST_MODELS,
    CountTokens,
    EmbedOptions,
    ListOptions,
    RerankOptions,
    list_models,
)
from llmclient.calls.options import GENERATE, OPTIONS, Options
from llmclient.chain.call import CallContext, Services
from llmclient.chain.gate import Gate
from llmclient.chain.run import Run
from llmclient.core.pickling import by_variable, rebuild
from llmclient.core.policies import Breaker, Timeouts, is_count
from llmclient.core.prices import Prices, read_prices
from llmclient.core.prompt import Prompt, read_prompt
from llmclient.core.response import Attempt, Check, Preview, Response
from llmclient.core.secrets import body_secrets, header_secrets
from llmclient.core.settings import read_options
from llmclient.core.slips import IN_THE_CLIENT, REQUIRED, explains
from llmclient.errors import ConfigurationError, InvalidRequestError
from llmclient.providers.base import Provider
from llmclient.state.interface import State
from llmclient.state.memory import MemoryState
from llmclient.stream import Stream
from llmclient.targets.chains import ChainSelector
from llmclient.targets.pool import Providers
from llmclient.targets.target import Deadlines, Setup
from llmclient.telemetry import Telemetry, observer
from llmclient.tenants.access import defaults_for_own_chains
from llmclient.tenants.tenant import Tenant
from llmclient.transport.engines import engines, guarded_engines

if TYPE_CHECKING:
    from llmclient.batches import Batch, BatchJob
    from llmclient.cache import ResponseCache
    from llmclient.calls.bulk import Bulk, Prompts
    from llmclient.calls.caching import CachedCalls
    from llmclient.calls.spending import Spend
    from llmclient.core.response import Embeddings, ModelInfo, Reranking

T = TypeVar("T")
_BREAKER = Breaker()


class LlmClient:
    """Calls a chain of providers, in order, until one gives a whole answer.

    Making one does no I/O and needs no event loop. One client serves any number of loops and threads.

    Args:
        providers: One provider or a list. Each is a "vendor:model" string, an adapter or a `Pool`.
        defaults: Options for every call. An adapter's `defaults` and the call's own win over them.
        timeout: Seconds for each attempt, or `Timeouts`. None means no limit.
        retries: How many more rounds follow when every provider has failed.
        engine: The HTTP library. The default is aiohttp on asyncio, and httpx on trio.
        http_client: Your own `AsyncClient`, from httpx or httpx2. It is never closed here.
        max_connections: The most connections to one host, for each event loop.
        breaker: When a failing provider rests. None turns resting off.
        on_attempt: Called with every `Attempt` as it ends.
        state: Where health, limits and budgets are kept. The default is this client's own memory,
            for health and limits only: a tenant's budget needs one that you chose, such as `SqliteState`.
        prices: Overrides the price table, by "provider:model", model or provider name.
        allow_private_hosts: Hosts, addresses or networks that a tenant's own chain may reach though they are
            not public.
        telemetry: By default, calls are reported once OpenTelemetry's SDK is in use. False turns that off.
        hooks: Objects with some of the methods `before`, `event`, `after` and `ended`. They see every call.
        response_cache: Keeps answers and embeddings, so that an equal call is not paid for again.
    """

    @explains(IN_THE_CLIENT)
    def __init__(
        self,
        providers: Providers,
        *,
        defaults: Options | None = None,
        timeout: float | Timeouts | None = 600,
        retries: int = 2,
        engine: Literal["aiohttp", "httpx"] | None = None,
        http_client: Any = None,
        max_connections: int = 1000,
        breaker: Breaker | None = _BREAKER,
        on_attempt: Callable[[Attempt], object] | None = None,
        state: State | None = None,
        prices: Prices | None = None,
        allow_private_hosts: Collection[str] = (),
        telemetry: Telemetry | bool | None = None,
        hooks: Sequence[object] = (),
        response_cache: "ResponseCache | None" = None,
    ) -> None:
        if not is_count(retries, 0):
            raise ConfigurationError(f"retries must be a whole number, 0 or more, not {retries!r}")
        if not isinstance(breaker, Breaker | None):
            raise ConfigurationError("breaker must be a Breaker or None")
        if state is not None and not hasattr(state, "take"):
            raise ConfigurationError("state must be MemoryState(), SqliteState(path) or RedisState(url)")
        if on_attempt is not None and not callable(on_attempt):
            raise ConfigurationError("on_attempt must be a function")
        try:
            self._defaults = read_options(defaults or {}, OPTIONS)
            timeout = read_options({"timeout": timeout}, OPTIONS).get("timeout", math.inf)
        except InvalidRequestError as error:
            raise ConfigurationError(str(error)) from None
        for name in self._defaults:
            if OPTIONS[name].per_call:
                raise ConfigurationError(f"`{name}` cannot be a default: give it to each call")
        self._services = Services(
            Gate(state or MemoryState(), max_connections),
            engines(engine, http_client, max_connections),
            guarded_engines(engine, max_connections, allow_private_hosts),
            retries,
            on_attempt,
            observer(telemetry),
        )
        deadlines = Deadlines().under(timeout).under(self._defaults.get("timeout"))
        setup = Setup(self._defaults, deadlines, breaker, read_prices(prices or {}))
        self._chains = ChainSelector(providers, setup, defaults_for_own_chains(self._defaults))
        self._dispatcher = Dispatcher(
            self._services,
            self._chains,
            self._defaults,
            Hooks(hooks),
            _cached_calls(response_cache),
            state is not None,
        )
        self._check_budget(self._defaults)
        # All that makes this client again in another process.
        self._providers = tuple(providers) if isinstance(providers, list) else providers
        self._keywords = {
            "defaults": dict(defaults or {}),
            "timeout": timeout,
            "retries": retries,
            "engine": engine,
            "http_client": http_client,
            "max_connections": max_connections,
            "breaker": breaker,
            "on_attempt": on_attempt,
            "state": state,
            "prices": prices,
            "allow_private_hosts": allow_private_hosts,
            "telemetry": telemetry,
            "hooks": hooks,
            "response_cache": response_cache,
        }

    @overload
    async def generate(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[Options]
    ) -> Response[None]: ...
    @overload
    async def generate(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[Options]
    ) -> Response[T]: ...
    @overload
    async def generate(
        self, prompt: Prompt, *, output: object, **options: Unpack[Options]
    ) -> Response[Any]: ...
    async def generate(
        self, prompt: Prompt = REQUIRED, *, output: object = None, **options: Unpack[Options]
    ) -> Response[Any]:
        """Get a whole answer from the first provider that gives one.

        Args:
            prompt: A string, or a list of messages and OpenAI-shaped dicts.
            output: A type or a JSON schema. The answer is validated, and given as `response.output`.
            options: Any of `Options`. They win over the adapter's and the client's `defaults`.

        Returns:
            The answer, with its usage, its cost and every attempt that was made.

        Raises:
            InvalidRequestError: The prompt or an option is wrong. Nothing was sent.
            ConfigurationError: A key, a price or a state is missing. Nothing was sent.
            BudgetExceededError: The tenant's budget does not cover the call.
            OutputValidationError: No provider's answer matched `output`.
            ProviderError: No provider answered.
        """
        call = self._dispatcher.context(GENERATE, _with_output(options, output))
        return await self._dispatcher.run(GENERATE, call, read_prompt(prompt), complete_chat)

    @overload
    def generate_stream(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[Options]
    ) -> Stream[None]: ...
    @overload
    def generate_stream(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[Options]
    ) -> Stream[T]: ...
    @overload
    def generate_stream(
        self, prompt: Prompt, *, output: object, **options: Unpack[Options]
    ) -> Stream[Any]: ...
    def generate_stream(
        self, prompt: Prompt = REQUIRED, *, output: object = None, **options: Unpack[Options]
    ) -> Stream[Any]:
        """Get an answer as events. It takes the arguments of `generate`, and is not awaited.

        Returns:
            The stream. Nothing is sent until it is entered or iterated.

        Raises:
            InvalidRequestError: The prompt or an option is wrong. The stream itself raises what `generate`
                does until its first content, and `StreamInterruptedError` after that.
        """
        call = self._dispatcher.context(GENERATE, _with_output(options, output))
        return Stream(self._dispatcher.stream(call, read_prompt(prompt)))

    @overload
    def generate_many(
        self,
        prompts: "Prompts",
        *,
        concurrency: int = 8,
        progress: bool = False,
        batch: "bool | Batch" = False,
        journal: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        output: None = None,
        **options: Unpack[Options],
    ) -> "Bulk[None]": ...
    @overload
    def generate_many(
        self,
        prompts: "Prompts",
        *,
        concurrency: int = 8,
        progress: bool = False,
        batch: "bool | Batch" = False,
        journal: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        output: type[T],
        **options: Unpack[Options],
    ) -> "Bulk[T]": ...
    @overload
    def generate_many(
        self,
        prompts: "Prompts",
        *,
        concurrency: int = 8,
        progress: bool = False,
        batch: "bool | Batch" = False,
        journal: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        output: object,
        **options: Unpack[Options],
    ) -> "Bulk[Any]": ...
    def generate_many(
        self,
        prompts: "Prompts",
        *,
        concurrency: int = 8,
        progress: bool = False,
        batch: "bool | Batch" = False,
        journal: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        output: object = None,
        **options: Unpack[Options],
    ) -> "Bulk[Any]":
        """Answer many prompts, `concurrency` at a time. `progress` shows a bar on stderr.

        Args:
            batch: True, or a `Batch`, sends them through vendors' batch APIs, at about half the price.
            journal: A file that makes the job safe to kill. Run it again, and it goes on where it was.
            retry_failed: Ask again for the prompts that the journal has as refused or invalid.

        Returns:
            The results as they finish, each a response or an error. Nothing is sent until it is iterated.

        Raises:
            InvalidRequestError: An option is wrong. The iteration raises only if the job cannot go on, as
                when no provider's key works, or the input is not the one that the journal has.
            ConfigurationError: `batch` is given, and no provider in the chain has a batch API.
        """
        from llmclient.calls.bulk import Bulk

        call = self._dispatcher.context(GENERATE, _with_output(options, output))
        self._check_budget(call.options)
        job = None
        if batch is not False or journal is not None or retry_failed is not False:
            from llmclient.batches.job import journalled

            job = journalled(self._dispatcher, call, batch, journal, retry_failed)
        return Bulk(self._dispatcher, call, prompts, concurrency, progress, job)

    @overload
    async def submit_batch(
        self, prompts: "Prompts", *, output: None = None, **options: Unpack[Options]
    ) -> "BatchJob[None]": ...
    @overload
    async def submit_batch(
        self, prompts: "Prompts", *, output: type[T], **options: Unpack[Options]
    ) -> "BatchJob[T]": ...
    @overload
    async def submit_batch(
        self, prompts: "Prompts", *, output: object, **options: Unpack[Options]
    ) -> "BatchJob[Any]": ...
    async def submit_batch(
        self, prompts: "Prompts", *, output: object = None, **options: Unpack[Options]
    ) -> "BatchJob[Any]":
        """Send prompts to the first provider that has a batch API, and do not wait for the answers.

        Returns:
            The job. Store its `id`, for `open_batch`.

        Raises:
            InvalidRequestError: A prompt or an option is wrong. Nothing was sent.
            ConfigurationError: No provider in the chain has a batch API, or a key is missing.
            BudgetExceededError: The tenant's budget does not cover the most that the job can use.
            ProviderError: The vendor did not take the job.
        """
        from llmclient.batches.submitted import submit

        call = self._dispatcher.context(GENERATE, _with_output(options, output))
        return await submit(self._dispatcher, call, prompts)

    @overload
    def open_batch(self, id: str, *, output: None = None, **options: Unpack[Options]) -> "BatchJob[None]": ...
    @overload
    def open_batch(self, id: str, *, output: type[T], **options: Unpack[Options]) -> "BatchJob[T]": ...
    @overload
    def open_batch(self, id: str, *, output: object, **options: Unpack[Options]) -> "BatchJob[Any]": ...
    def open_batch(self, id: str, *, output: object = None, **options: Unpack[Options]) -> "BatchJob[Any]":
        """Return the job with this id. Nothing is sent, and it is not awaited.

        Give the `tenant`, `providers`, `model`, `output`, `tools` and `stop` that `submit_batch` had.

        Raises:
            InvalidRequestError: An option is wrong, or the id is not one that `submit_batch` gave.
        """
        from llmclient.batches.submitted import BatchJob

        return BatchJob(
            self._dispatcher, self._dispatcher.context(GENERATE, _with_output(options, output)), id
        )

    async def embed(
        self,
        texts: str | Iterable[str] = REQUIRED,
        dimensions: int | None = None,
        *,
        array: bool = False,
        **options: Unpack[EmbedOptions],
    ) -> "Embeddings":
        """Get a vector for each text, all from one model: that of the first provider that can embed.

        Returns:
            The vectors in the texts' order, with the usage and attempts of all the batches. With `array`,
            `vectors` is one NumPy array of float32, with a row for each text.

        Raises:
            InvalidRequestError: A text is empty or not a string. Nothing was sent.
            ContextLengthError: A text is too long for the model.
            ProviderError: No provider with that model answered.
        """
        from llmclient.calls.embedding import EMBED, as_asked, embed, import_numpy, read_texts

        async def perform(call: CallContext, given: list[str]) -> "Embeddings":
            if call.options.get("array"):
                await runtime.load_once(import_numpy)  # Before anything is paid for.
            cache, texts = self._dispatcher.cache_for(call), read_texts(given)
            return as_asked(call, await (embed(call, texts) if cache is None else cache.embed(call, texts)))

        call = self._dispatcher.context(EMBED, {**options, "dimensions": dimensions, "array": array or None})
        return await self._dispatcher.run(EMBED, call, read_texts(texts), perform)

    async def rerank(
        self, query: str, documents: Iterable[str], top_n: int | None = None, **options: Unpack[RerankOptions]
    ) -> "Reranking":
        """Rank documents by how well they answer a query, with the first provider that can.

        Returns:
            The best `top_n` documents, or all of them, the best first.

        Raises:
            InvalidRequestError: The query or a document is empty or not a string. Nothing was sent.
            ProviderError: No provider ranked them.
        """
        from llmclient.calls.rerank import RERANK, read_query_and_documents, rerank

        call = self._dispatcher.context(RERANK, {**options, "top_n": top_n})
        return await self._dispatcher.run(RERANK, call, read_query_and_documents(query, documents), rerank)

    async def count_tokens(
        self, prompt: Prompt = REQUIRED, *, output: object = None, **options: Unpack[Options]
    ) -> int:
        """Return how many input tokens a prompt takes, as the first provider that can count says.

        Raises:
            ProviderError: No provider could count it.
        """
        call = self._dispatcher.context(COUNT_TOKENS, _with_output(options, output))
        return await self._dispatcher.run(
            COUNT_TOKENS, call, read_prompt(prompt), lambda *asked: Run(CountTokens(*asked)).complete()
        )

    async def list_models(self, **options: Unpack[ListOptions]) -> "list[ModelInfo]":
        """Return all the models of the first provider that gives its whole list.

        Raises:
            ProviderError: No provider gave one.
        """
        call = self._dispatcher.context(LIST_MODELS, options)
        return await self._dispatcher.run(
            LIST_MODELS, call, (), lambda call, _: list_models(call, call.chain.order())
        )

    async def spend(self, tenant: Tenant) -> "Spend":
        """Return what a tenant has used of its budget in this period, and what is left. Nothing is sent."""
        from llmclient.calls.spending import read_spend

        options = read_options({"tenant": tenant}, OPTIONS)
        self._check_budget(options)
        return await read_spend(self._services.gate.state, tenant)

    def preview(
        self,
        prompt: Prompt = REQUIRED,
        *,
        output: object = None,
        stream: bool = False,
        **options: Unpack[Options],
    ) -> list[Preview]:
        """Return what each provider would be sent, with secrets masked. Nothing is sent.

        Raises:
            InvalidRequestError: The prompt or an option is wrong. One provider's objection is in its row.
        """
        call = self._dispatcher.context(GENERATE, _with_output(options, output))
        return self._dispatcher.preview(call, read_prompt(prompt), stream)

    async def check(
        self, *, timeout: float | Timeouts | None = None, tenant: Tenant | None = None
    ) -> list[Check]:
        """Make one tiny call to each provider, all at once, and return a row for each, failed or not."""
        call = self._dispatcher.context(CHECK, {"timeout": timeout, "tenant": tenant})
        return await self._dispatcher.run(CHECK, call, read_prompt("Say OK."), check_all)

    def health(self, *, tenant: Tenant | None = None, operation: OperationName = "generate") -> list[Health]:
        """Return what the breaker knows of each provider for one kind of call. Nothing is sent."""
        call = self._dispatcher.context(GENERATE, {"tenant": tenant})
        return [health_of(call, target, operation) for target in call.chain.targets]

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The options that every call starts from."""
        return MappingProxyType(self._defaults)

    @property
    def members(self) -> list[tuple[str, Provider]]:
        """The adapters of the client's own chain, in order, each with its name in the chain."""
        return [(target.name, target.provider) for target in self._chains.own().targets]

    def override(self, providers: Providers) -> contextlib.AbstractContextManager[None]:
        """For tests: inside the block, all calls of this client, from any task or thread, use this chain."""
        return self._chains.override(providers)

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """A client set up by `LLMCLIENT_PROVIDERS` and the variables beside it. Keywords win over them."""
        from llmclient.config import read_environment

        return cls(**read_environment(**overrides))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """A client set up by a TOML file. The keywords win over it."""
        from llmclient.config import read_file

        return cls(**read_file(path, **overrides))

    async def aclose(self) -> None:
        """Close the client's connections. A later call opens new ones."""
        await self._dispatcher.end_jobs()
        await self._dispatcher.hooks.aclose()
        await self._services.engines.aclose()
        await self._services.guarded_engines.aclose()
        await self._services.gate.state.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._pickled_as(type(self))

    def _pickled_as(self, kind: type) -> tuple[Any, ...]:
        keywords = dict(self._keywords)
        if keywords["http_client"] is not None:
            raise TypeError(
                "a client with its own http_client cannot be pickled, since that holds connections"
            )
        secrets = [
            *[
                one
                for headers in self._defaults.get("headers", {}).values()
                for one in header_secrets(headers)
            ],
            *body_secrets(self._defaults.get("extra_body", {})),
        ]
        keywords["defaults"] = by_variable(keywords["defaults"], secrets)
        return rebuild, (kind, (self._providers,), keywords)

    def _check_budget(self, options: Mapping[str, Any]) -> None:
        self._dispatcher.check_budget(options)


def _with_output(options: Mapping[str, Any], output: object) -> Mapping[str, Any]:
    return options if output is None else {**options, "output": output}


def _cached_calls(cache: object) -> "CachedCalls | None":
    if cache is None:
        return None
    from llmclient.cache import ResponseCache
    from llmclient.calls.caching import CachedCalls

    if not isinstance(cache, ResponseCache):
        raise ConfigurationError("response_cache must be a ResponseCache(path_or_redis_url)")
    return CachedCalls(cache)
