import codecs
import inspect
import json
import os
import traceback
from decimal import Decimal

import pytest

from llmclient import (
    Breaker,
    ConfigurationError,
    Limits,
    LlmClient,
    Options,
    Pool,
    RedisState,
    Timeouts,
    provider,
)
from llmclient.config import read_environment, read_file, schema
from llmclient.providers.base import ProviderOptions
from tests.support.answering import TEXT, answer
from tests.support.formats import FORMATS

SECRET = "gsk_Zq81hunter2Xy"
ONE = 'providers = ["ollama:a"]\n'
TABLE = '[[providers]]\nmodel = "ollama:a"\n'


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("LLMCLIENT_")]:
        monkeypatch.delenv(name)


def saved(text):
    with open("llm.toml", "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return "llm.toml"


@pytest.fixture
def variables(monkeypatch):
    def set_all(**values):
        for name, value in {"PROVIDERS": "ollama:a", **values}.items():
            monkeypatch.setenv(f"LLMCLIENT_{name}", value)

    return set_all


def refusal(read, *arguments):
    with pytest.raises(ConfigurationError) as caught:
        read(*arguments)
    assert caught.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


async def test_a_file_sets_up_the_requests(serve, monkeypatch):
    server = serve(answer)
    monkeypatch.setenv("OFFICE_KEY", f"\ufeff{SECRET}\r\n")
    monkeypatch.setenv("TOKEN", "gate-0001")
    monkeypatch.setenv("SPARE_URL", server.url)
    path = saved(f"""
        retries = 0
        defaults = {{ system = "Be brief.", max_tokens = 50 }}
        prices = {{ office = {{ input = 0.1, output = 2 }} }}
        [[providers]]
        model = "ollama:down"
        base_url_env = "SPARE_URL"
        num_ctx = 4096
        [[providers]]
        model = "openai-chat:big"
        name = "office"
        base_url = "{server.url}/v1"
        api_key_env = "OFFICE_KEY"
        headers = {{ x-team = "search" }}
        headers_env = {{ x-token = "TOKEN" }}
        extra_body = {{ top_k = 3 }}
        defaults = {{ temperature = 0.5, seed = 1, timeout = {{ idle = 30 }} }}
        quirks = {{ refuses = ["seed"] }}
    """)
    async with LlmClient.from_config(path) as client:
        response = await client.generate("Hi")
    assert (response.content, response.provider, response.cost) == (TEXT, "office", Decimal("0.0000151"))
    first, second = server.requests
    assert first.json["options"]["num_ctx"] == 4096 and "authorization" not in first.headers
    sent = {"authorization": f"Bearer {SECRET}", "x-team": "search", "x-token": "gate-0001"}
    assert sent.items() <= second.headers.items()
    assert {"top_k": 3, "temperature": 0.5, "max_tokens": 50}.items() <= second.json.items()
    assert "seed" not in second.json and second.json["messages"][0]["content"] == "Be brief."


async def test_a_pool_in_the_environment_shares_by_weight(serve, variables, monkeypatch):
    server = serve(answer)
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    variables(PROVIDERS=" ollama:a:4b * 3 | ollama:b ,\n ollama:spare,\r")
    async with LlmClient.from_env() as client:
        for _ in range(8):
            await client.generate("Hi")
    assert sorted(request.json["model"] for request in server.requests) == ["a:4b"] * 6 + ["b"] * 2


def test_a_file_and_the_environment_give_the_same(variables):
    path = saved("""
        providers = [{ pool = ["ollama:a", "ollama:b"], weights = [2, 1] }, "ollama:c"]
        retries = 0
        engine = "httpx"
        max_connections = 7
        allow_private_hosts = ["[::1]", "10.0.0.0/8"]
        timeout = { connect = 2, idle = 0.5 }
        breaker = { failures = 5 }
        limits = { concurrency = 4, when_full = "next" }
        defaults = { stop = ["END", "\\n"], cache = true, reasoning = "low", hedge_after = 0 }
        prices = { a = { input = 1.1 }, b = "openai:gpt-5" }
        state = { url = "unix:///nowhere/redis.sock", prefix = "shop", lease = 5 }
    """)
    variables(
        PROVIDERS="ollama:a*2|ollama:b,ollama:c",
        RETRIES=" 0\r",
        ENGINE="HTTPX",
        MAX_CONNECTIONS="7",
        ALLOW_PRIVATE_HOSTS="[::1], 10.0.0.0/8",
        TIMEOUT="",
        TIMEOUT_CONNECT="2",
        TIMEOUT_IDLE="0.5",
        BREAKER="on",
        BREAKER_FAILURES="5",
        LIMITS_CONCURRENCY="4",
        LIMITS_WHEN_FULL="next",
        DEFAULTS_STOP='["END", "\\n"]',
        DEFAULTS_CACHE="yes",
        DEFAULTS_REASONING="Low",
        DEFAULTS_HEDGE_AFTER="0",
        PRICES='{"a": {"input": 1.1}, "b": "openai:gpt-5"}',
        STATE_URL=f"unix://:{SECRET}@/nowhere/redis.sock",
        STATE_PREFIX="shop",
        STATE_LEASE="5",
    )
    for read in (read_file(path), read_environment()):
        LlmClient(**read)
        pool, last = read.pop("providers")
        assert pool.weights == (2, 1)
        assert [one.model for one in (*pool.providers, last)] == ["a", "b", "c"]
        assert {one.limits for one in (*pool.providers, last)} == {Limits(concurrency=4, when_full="next")}
        assert repr(read.pop("state")) == repr(RedisState("unix:///nowhere/redis.sock", prefix="shop"))
        prices = read.pop("prices")
        assert (prices["a"].input, prices["b"]) == (Decimal("1.1"), "openai:gpt-5")
        assert read == {
            "retries": 0,
            "engine": "httpx",
            "max_connections": 7,
            "allow_private_hosts": ["[::1]", "10.0.0.0/8"],
            "timeout": Timeouts(connect=2, idle=0.5),
            "breaker": Breaker(failures=5),
            "defaults": {"stop": ["END", "\n"], "cache": True, "reasoning": "low", "hedge_after": 0},
        }


def test_switching_off(variables):
    variables(BREAKER="off", BREAKER_REST="5", TIMEOUT="inf", TELEMETRY="off")
    for read in (
        read_environment(),
        read_file(saved(ONE + "breaker = false\ntimeout = inf\ntelemetry = false")),
    ):
        assert (read["breaker"], read["timeout"], read["telemetry"]) == (None, float("inf"), False)
        LlmClient(**read)


def test_a_timeouts_parts_lie_over_its_whole(variables):
    variables(TIMEOUT="30", TIMEOUT_CONNECT="2")
    read = read_environment()
    assert (read["timeout"], read["defaults"]) == (30, {"timeout": Timeouts(connect=2)})


def test_a_providers_own_limits_win():
    read = read_file(saved("limits.concurrency = 4\n" + TABLE + "limits.requests_per_minute = 9"))
    assert read["providers"][0].limits == Limits(requests_per_minute=9)


def test_nothing_is_made_of_an_overridden_key():
    path = saved(f'limits.concurrency = 4\nstate.url_env = "UNSET"\n{TABLE}api_key_env = "UNSET"')
    own = provider("ollama:c")
    read = read_file(path, providers=[Pool(["vllm:b"]), own], state=None)
    assert read["providers"][0].providers[0].limits == Limits(concurrency=4)
    assert (read["providers"][1], read["state"]) == (own, None)


@pytest.mark.parametrize(
    ("keys", "url"),
    [
        ({"model": "bedrock:m", "region": "eu-west-1", "profile": "p"}, "bedrock-runtime.eu-west-1."),
        ({"model": "vertex:claude-x", "project": "p", "location": "us-east5"}, "/p/locations/us-east5/"),
        (
            {"model": "azure:d", "base_url": "https://a.openai.azure.com", "api_version": "2025"},
            "version=2025",
        ),
        ({"model": "foundry:d", "resource": "mine"}, "mine.services.ai.azure.com"),
    ],
)
def test_a_clouds_keys(keys, url, variables):
    variables(PROVIDERS=json.dumps([keys]))
    assert url in LlmClient.from_env().preview("Hi")[0].url


def test_the_schema_keeps_up_with_the_keywords():
    client = set(inspect.signature(LlmClient).parameters) - set(schema.Config.model_fields)
    assert client == {"http_client", "on_attempt"}
    assert set(ProviderOptions.__annotations__) - set(schema.ProviderTable.model_fields) == {
        "api_key",
        "vendor",
    }
    assert set(schema.DefaultsTable.model_fields) <= set(Options.__annotations__)
    for table, value in [("TimeoutTable", Timeouts), ("LimitsTable", Limits), ("BreakerTable", Breaker)]:
        assert tuple(getattr(schema, table).model_fields) == value.__struct_fields__


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE + "retrys = 1", "retrys: unknown key; did you mean 'retries'?"),
        (ONE + "Timeout = 1", "Timeout: unknown key; did you mean 'timeout'?"),
        (ONE + "max_tokens = 1", "max_tokens: unknown key; did you mean 'defaults.max_tokens'?"),
        (ONE + "base_url = 'x'", "base_url: unknown key; it belongs in a provider's table"),
        (ONE + "breaker.zzz = 1", "breaker.zzz: unknown key; use one of: failures, rest"),
        (ONE + "timeout.conect = 1", "timeout.conect: unknown key; did you mean 'connect'?"),
        (ONE + "prices.'a:1.5'.inpt = 1", "prices.\"a:1.5\".inpt: unknown key; did you mean 'input'?"),
        (TABLE + "retries = 1", "providers[0].retries: unknown key; it belongs above the first table"),
        (TABLE + "timeout = 1", "providers[0].timeout: unknown key; it belongs above the first table, or in"),
        (
            TABLE * 2 + "limits.concurency = 1",
            "providers[1].limits.concurency: unknown key; did you mean 'co",
        ),
        (TABLE + "quirks.refuse = []", "providers[0].quirks.refuse: unknown key; did you mean 'refuses'?"),
        (TABLE + "region = 'x'", "providers[0].region: ollama does not take this key"),
        (TABLE + "base_url = 'x'", "providers[0]: base_url must be a URL"),
        (
            TABLE + "base_url = 'x'\nbase_url_env = 'X'",
            "providers[0].base_url: give base_url or base_url_env",
        ),
        (
            TABLE + "defaults.temperature = 3",
            "providers[0].defaults.temperature: must be a number from 0 to 2",
        ),
        (
            "providers = [{pool = ['ollama:a', {modle = 'x'}]}]",
            "providers[0].pool[1].modle: unknown key; did",
        ),
        ("providers = [{pol = ['ollama:a']}]", "providers[0].pol: unknown key; did you mean 'pool'?"),
        ("providers = [{pool = ['ollama:a'], weights = [1, 2]}]", "providers[0].weights: a Pool's weights"),
        ("providers = [{pool = []}]", "providers[0].pool: is empty"),
        ("providers = [{name = 'a'}]", "providers[0].model: is missing"),
        ("providers = [1]", "providers[0]: must be a table"),
        (
            "providers = ['ollama:a', 'olama:b']",
            "providers[1]: unknown vendor 'olama'; did you mean 'ollama'?",
        ),
        ("providers = ['ollama:a, ollama:b']", "providers[0]: a model id has no space"),
        ("[providers]\nmodel = 'ollama:a'", "providers: must be a list"),
        ("", "providers: no provider is named"),
        (ONE + "retries = true", "retries: must be a number"),
        (ONE + "retries = -1", "retries: must be greater than or equal to 0"),
        (ONE + "timeout = '1 minute'", "timeout: must be a number"),
        (ONE + "timeout = nan", "timeout: must be greater than 0"),
        (ONE + "engine = 'curl'", "engine: must be 'aiohttp' or 'httpx'"),
        (ONE + "allow_private_hosts = ['http://a']", "allow_private_hosts: allow_private_hosts must be"),
        (ONE + "state.prefix = 'a'", "state.url: is missing"),
        (ONE + "state = 'redis'", "state: must be 'memory'; for Redis"),
        (ONE + "state = true", "state: must be 'memory'; for Redis"),
        (ONE + "state.url = 'nowhere'", "state: RedisState needs a URL"),
        (TABLE + "api_key_env = 'NO_SUCH'", "providers[0].api_key_env: the variable NO_SUCH is not set"),
        (TABLE + "headers_env.x-a = 'NO_SUCH'", "providers[0].headers_env.x-a: the variable NO_SUCH is not"),
        (ONE + "state.url_env = 'NO_SUCH'", "state.url_env: the variable NO_SUCH is not set"),
    ],
)
def test_a_mistake_has_its_file_and_place(text, message):
    assert refusal(LlmClient.from_config, saved(text)).startswith(f"llm.toml: {message}")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (TABLE + "api_key = '%s'", "api_key_env"),
        (TABLE + "apikey = '%s'", "api_key_env"),
        ("api_key = '%s'", "api_key_env"),
        (TABLE + "api_key_env = '%s'", "not its value"),
        (TABLE + "api_key_env = ['%s']", "must be a string"),
        (TABLE + "headers.Authorization = '%s'", "headers_env"),
        (TABLE + "headers.x-pass = 'Bearer %s'", "headers_env"),
        (TABLE + "headers_env.authorization = 'Bearer %s'", "not its value"),
        (TABLE + "base_url = 'https://a.example.com?key=%s'", "base_url_env"),
        (TABLE + "base_url = 'https://me:%s@a.example.com'", "base_url_env"),
        (TABLE + "extra_body.routes = [{ api_key = '%s' }]", "extra_body.routes.api_key"),
        (ONE + "state.url = 'redis://:%s@a.example.com'", "url_env"),
        (ONE + "state.url = 'redis://me:a/%s@a.example.com'", "url_env"),
        (ONE + "state.url = 'redis://a.example.com?password=%s'", "url_env"),
        (ONE + "state.url = 'redis://:[%s]@a.example.com'", "state.url"),
        ("providers = ['%s']", "vendor:model"),
        (TABLE + "api_key = %s", "not valid TOML"),
    ],
)
def test_a_secret_is_refused_and_not_repeated(text, advice):
    assert advice in refusal(LlmClient.from_config, saved(text % SECRET))


def test_an_empty_variable_is_no_key(monkeypatch):
    monkeypatch.setenv("MY_KEY", " ")
    assert refusal(read_file, saved(TABLE + "api_key_env = 'MY_KEY'")).endswith("MY_KEY is empty")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(end):
    text = f'\n {ONE}\ndefaults.system = """a\nb"""  '.replace("\n", end)
    assert read_file(saved(codecs.BOM_UTF8 + text.encode()))["defaults"] == {"system": "a\nb"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ONE.encode("utf-16"), "is not UTF-8"),
        (ONE.encode("utf-16-le"), "is not UTF-8"),
        (b"#" * (2**20 + 1), "is over 1 MB"),
        (b"\n\nretries = \n", "line 3"),
        (b"a = " + b"[" * 5000, "is not valid TOML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read(data, message):
    assert message in refusal(read_file, saved(data))


def test_a_missing_file():
    assert refusal(read_file, "none.toml") == "none.toml cannot be read: No such file or directory"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TIMOUT", "1", ": unknown variable; did you mean LLMCLIENT_TIMEOUT?"),
        ("timeout", "1", ": unknown variable; did you mean LLMCLIENT_TIMEOUT?"),
        ("PROVIDER", "a:b", ": unknown variable; did you mean LLMCLIENT_PROVIDERS?"),
        ("MAX_TOKENS", "1", ": unknown variable; did you mean LLMCLIENT_DEFAULTS_MAX_TOKENS?"),
        ("REDIS_URL", SECRET, ": unknown variable; did you mean LLMCLIENT_STATE_URL?"),
        ("ZZZ", SECRET, ": unknown variable; use one of: LLMCLIENT_PROVIDERS, "),
        ("PROVIDERS", " , ", ": no provider is named"),
        ("PROVIDERS", "ollama:a ollama:b", "[0]: a model id has no space"),
        ("PROVIDERS", "ollama:a,ollama:b*x|ollama:c", "[1]: a weight is a number"),
        ("PROVIDERS", "ollama:a|", "[0]: a provider is written"),
        ("PROVIDERS", f'[{{"model": "ollama:a", "api_key": "{SECRET}"}}]', "[0].api_key: a secret"),
        ("PRICES", "{", " is not valid JSON"),
        ("RETRIES", "1.5", ": must be a whole number"),
        ("LIMITS_CONCURRENCY", "0", ": must be greater than or equal to 1"),
        ("TIMEOUT_IDLE", "soon", ": must be a number"),
        ("BREAKER", "maybe", ": must be true or false"),
        ("DEFAULTS_REASONING", "most", ": must be 'off' or"),
        ("STATE_URL", SECRET, ": RedisState needs a URL"),
        ("STATE", f"redis://:{SECRET}@a.example.com", ": must be 'memory'; for Redis"),
    ],
)
def test_a_mistake_names_its_variable(variables, name, value, message):
    variables(**{"TIMEOUT": "5", name: value})
    assert refusal(LlmClient.from_env).startswith(f"LLMCLIENT_{name}{message}")


def test_the_state_cannot_be_both_memory_and_redis(variables):
    variables(STATE="memory", STATE_URL=f"unix://:{SECRET}@/nowhere/redis.sock")
    assert refusal(LlmClient.from_env) == "LLMCLIENT_STATE: set this or LLMCLIENT_STATE_URL, not both"


def test_variables_that_are_not_settings_are_left_alone(variables):
    variables(
        PROVIDERS='[{"model": "ollama:a", "api_key_env": "LLMCLIENT_MY_KEY"}]',
        MY_KEY=SECRET,
        API_SERVICE_HOST="a",
        PORT_80_TCP="b",
        CONFIG="c",
    )
    assert read_environment()["providers"][0].api_key == SECRET


def test_a_state_path_starts_at_the_files_folder_or_the_working_directory(tmp_path, variables):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/llm.toml").write_text(ONE + "state = { path = 'state.db', lease = 5 }")
    assert repr(read_file("etc/llm.toml")["state"]) == f"SqliteState('{tmp_path}/etc/state.db')"
    variables(STATE_PATH="own.db", STATE_TIMEOUT="2")
    assert repr(read_environment()["state"]) == f"SqliteState('{tmp_path}/own.db')"


def test_a_bad_state_path_is_named(variables):
    variables(STATE_PATH=saved(ONE * 50))
    assert refusal(LlmClient.from_env).startswith("LLMCLIENT_STATE_PATH: ")
    variables(STATE_URL=f"unix://:{SECRET}@/nowhere/redis.sock")
    assert "LLMCLIENT_STATE_URL: is for Redis" in refusal(LlmClient.from_env)
    for path in ("", f"redis://:{SECRET}@a.example.com"):
        assert "state: SqliteState needs the path" in refusal(read_file, saved(f"{ONE}state.path = '{path}'"))


class Shout:
    def after(self, call, response):
        return response.replace(content=response.content.upper())


async def test_a_file_names_hooks_and_a_cache(serve, tmp_path):
    server = serve(FORMATS[1].answer("Hello"))
    (path := tmp_path / "llm.toml").write_text(
        f"hooks = ['{__name__}:Shout']\nresponse_cache.path = 'cache.db'\n"
        f"[[providers]]\nmodel = 'openai-chat:m'\nbase_url = '{server.url}'\n"
    )
    responses = [await LlmClient.from_config(path).generate("Hi") for _ in range(2)]
    assert [(response.content, response.cached) for response in responses] == [
        ("HELLO", False),
        ("HELLO", True),
    ]
    assert (tmp_path / "cache.db").exists()
    path.write_text("providers = 'ollama:m'\nhooks = ['no_such_module:hook']")
    assert "hooks: cannot load 'no_such_module:hook'" in refusal(lambda: LlmClient.from_config(path))
