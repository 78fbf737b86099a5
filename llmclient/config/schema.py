"""What a configuration may hold: its keys, the one-line form of a chain, and the rules for secrets.

A secret is named by its environment variable. It is never written in a configuration or quoted in an error.
An environment variable's value is text, so every number can be read from text too.
"""

import os
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints
from urllib.parse import urlsplit

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from llmclient.calls.options import OPTIONS, Options
from llmclient.config.errors import ConfigProblem, under_key
from llmclient.core.messages import Cache, Text
from llmclient.core.policies import Breaker, Limits, Timeouts
from llmclient.core.prices import Amount, Price
from llmclient.core.secrets import secrets_in
from llmclient.core.settings import Settings, suggestion
from llmclient.errors import ConfigurationError
from llmclient.targets.pool import Pool
from llmclient.translate.quirks import DEFAULTS as QUIRKS

# An error quotes a variable's name only if it matches this. An API key that was pasted in its place has lower
# case or a long unbroken run, so it does not match.
_PLAINLY_A_NAME = re.compile(r"[A-Z][A-Z0-9]{0,15}(_[A-Z0-9]{1,15})*")
_SECRET_FIELD = re.compile(r"(.*[-_])?(api[-_]?key|password|secret|(access|auth)[-_]token)", re.IGNORECASE)


def trimmed(value: str) -> str:
    return value.lstrip("\ufeff").strip()


def read_variable(name: str, *key_path: str) -> str:
    """The value of the variable that a `*_env` key names."""
    if value := trimmed(os.environ.get(name.strip(), "")):
        return value
    if _PLAINLY_A_NAME.fullmatch(name):
        raise ConfigProblem(
            f"the variable {name} is {'empty' if name in os.environ else 'not set'}", *key_path
        )
    raise ConfigProblem(
        "no such variable is set; give a variable's name, with no $, and not its value", *key_path
    )


def _secret_written(instead: str, *key_path: str) -> ConfigProblem:
    return ConfigProblem(
        f"a secret must not be written here; name the variable that holds it in {instead}", *key_path
    )


def check_url(url: str, instead: str) -> str:
    """Refuse a URL that holds a secret. `instead` is the key that should be used for one."""
    try:
        has_password = bool(urlsplit(url.strip()).password) or re.search(r"//[^/]*:.*@", url)
    except ValueError:  # The parser's own error can quote the password.
        raise ConfigProblem("is not a URL") from None
    if has_password or secrets_in({}, url):
        raise _secret_written(instead)
    return url


def check_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if secrets_in({name: value}) or re.match(r"\s*(bearer|basic)\s", value, re.IGNORECASE):
            raise _secret_written("headers_env", name)
    return headers


def check_body(body: dict[str, Any]) -> dict[str, Any]:
    for name, value in body.items():
        if isinstance(value, str) and _SECRET_FIELD.fullmatch(name):
            raise ConfigProblem("a secret must not be written here; make this provider in code", name)
        with under_key(name):
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, dict):
                    check_body(item)
    return body


def split_list(text: str) -> list[str]:
    return [item.strip() for item in re.split(r"[,\n]", text) if item.strip()]


def read_entry(text: str) -> dict[str, Any]:
    """The table for one entry of a chain: "a:x" is a provider, and "a:x | b:y*3" is a weighted pool."""
    if "|" not in text:
        return {"model": check_spec(text)}
    specs, weights = [], []
    for member in text.split("|"):
        spec, star, weight = member.partition("*")
        if star and not re.fullmatch(r"\d+(\.\d+)?", weight.strip()):
            raise ConfigProblem("a weight is a number after the model, as in 'groq:llama*3'")
        specs.append(check_spec(spec))
        weights.append(float(weight or 1))
    return {"pool": specs, "weights": weights}


def check_spec(text: str) -> str:
    """Check and trim a "vendor:model" string.

    Vendors' model ids are not known here, so without this a missing comma would show only at the first call.
    """
    vendor, _, model = (part.strip() for part in text.partition(":"))
    if not model:  # The text is not quoted: a key is sometimes pasted here.
        raise ConfigProblem("a provider is written 'vendor:model', as in 'ollama:qwen3:4b'")
    if vendor.lower() != "local" and re.search(r"[\s,;|*]", model):
        raise ConfigProblem(
            "a model id has no space or any of , ; | * in it: "
            "commas part providers, | parts a pool's members, and * gives a member's weight"
        )
    return f"{vendor}:{model}"


def read_chain(text: str) -> list[str | Pool]:
    """Return the providers and pools in a text such as "a:x | b:y*3, c:z".

    That example is a pool of two, and then a fallback. Raises `ConfigurationError` if the text is malformed.
    """
    try:
        entries = [read_entry(item) for item in split_list(text)]
    except ConfigProblem as problem:
        raise ConfigurationError(str(problem)) from None
    return [entry.get("model") or Pool(entry["pool"], entry["weights"]) for entry in entries]


def _not_bool(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read true as 1.
        raise ConfigProblem("must be a number")
    return value


def _split_if_text(value: object) -> object:
    return split_list(value) if isinstance(value, str) else value


def _lowercase(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_if_text(value: object) -> object:
    return read_entry(value) if isinstance(value, str) else value


_NUMBER, _WORD = BeforeValidator(_not_bool), BeforeValidator(_lowercase)
_TABLE, _PLAIN = Tag("<table>"), Tag("<plain>")
_BY_SHAPE = Discriminator(lambda value: "<table>" if isinstance(value, dict) else "<plain>")

Whole = Annotated[int, _NUMBER]
Number = Annotated[float, _NUMBER]
Count = Annotated[int, Field(ge=1), _NUMBER]
Seconds = Annotated[float, Field(gt=0), _NUMBER]
Finite = Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER]
Dollars = Annotated[Decimal, Field(ge=0), _NUMBER]


class Table(BaseModel):
    """One table of a configuration. It refuses unknown keys, and suggests what was meant."""

    model_config = ConfigDict(defer_build=True, hide_input_in_errors=True)
    builds: ClassVar[type | None] = None  # The type that takes this table's keys as keywords, if one does.

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key == "api_key":
                raise _secret_written("a provider's api_key_env", key)
            if key not in cls.model_fields:
                raise ConfigProblem(f"unknown key{_advice(key, cls)}", key)
        return given

    def given(self) -> dict[str, Any]:
        """The keys that were set. The rest are left out, so that each class applies its own defaults."""
        return {key: value for key, value in self if value is not None}

    def _not_both(self, key: str) -> None:
        if {key, f"{key}_env"} <= self.given().keys():
            raise ConfigProblem(f"give {key} or {key}_env, not both", key)


# How a configuration writes each type of a struct's field.
_FIELD_WRITTEN_AS: dict[object, object] = {
    int: Count,
    int | None: Count,
    float: Finite,
    float | None: Seconds,  # An optional timeout may be `inf`.
    Amount: Dollars,
    Amount | None: Dollars,
}


def _struct_table(struct: type[msgspec.Struct]) -> type[Table]:
    """A table with a key for each field of a struct, such as `Limits`."""
    fields: dict[str, Any] = {}
    for field in msgspec.structs.fields(struct):
        is_choice = get_origin(field.type) is Literal
        written: Any = Annotated[field.type, _WORD] if is_choice else _FIELD_WRITTEN_AS[field.type]
        fields[field.name] = (written, ...) if field.required else (written | None, None)
    table = create_model(struct.__name__, __base__=Table, **fields)
    table.builds = struct
    return table


TimeoutTable: Any = _struct_table(Timeouts)
BreakerTable: Any = _struct_table(Breaker)
LimitsTable: Any = _struct_table(Limits)
PriceTable: Any = _struct_table(Price)
Timeout = Annotated[Annotated[Seconds, _PLAIN] | Annotated[TimeoutTable, _TABLE], _BY_SHAPE]


class StoreTable(Table):
    """Where something is kept: in a file, or on a Redis server."""

    path: str | None = None
    url: str | None = None
    url_env: str | None = None

    @field_validator("url")
    @classmethod
    def _no_password_in_a_file(cls, url: str, info: ValidationInfo) -> str:
        return check_url(url, "url_env") if info.context == "file" else url


class StateTable(StoreTable):
    prefix: str | None = None
    timeout: Finite | None = None
    lease: Finite | None = None

    @model_validator(mode="after")
    def _one_store(self) -> Self:
        self._not_both("url")
        if self.path is not None:
            for key in ("url", "url_env", "prefix"):
                if key in self.given():
                    raise ConfigProblem("is for Redis, and cannot be set beside the state's path", key)
        elif self.url is None and self.url_env is None:
            raise ConfigProblem("is missing; set it for Redis, or the state's path for a file", "url")
        return self


class CacheTable(StoreTable):
    ttl: Seconds | None = None
    max_bytes: Count | None = None

    @model_validator(mode="after")
    def _one_store(self) -> Self:
        if len(self.given().keys() & {"path", "url", "url_env"}) != 1:
            raise ConfigProblem("set one of path, url and url_env for the cache", "path")
        return self


def _memory(value: object) -> object:
    if _lowercase(value) != "memory":
        raise ConfigProblem("must be 'memory'; for Redis, set the state's url, and for a file, its path")
    return "memory"


_State = Annotated[
    Annotated[str, BeforeValidator(_memory), _PLAIN] | Annotated[StateTable, _TABLE], _BY_SHAPE
]


# How a configuration writes each type of option. Any other type, such as a function, is for code only.
_OPTION_WRITTEN_AS: dict[object, object] = {
    str | None: str,
    str | Text | None: str,
    int | None: Whole,
    float | None: Number,
    bool | None: bool,
    str | Sequence[str] | None: Annotated[
        list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ],
    float | Timeouts | None: Timeout,
    Cache | None: Annotated[Cache, Field(union_mode="left_to_right")],
}


class _OptionsTable(Table):
    builds = dict

    @field_validator("*")
    @classmethod
    def _in_range(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None and not isinstance(value, Table):
            OPTIONS[str(info.field_name)].read(value)
        return value


def _options_table(options: type) -> Any:
    """A table with a key for each of these options that a configuration can hold."""
    fields: dict[str, Any] = {}
    for name, kind in get_type_hints(options).items():
        is_choice = get_origin(get_args(kind)[0]) is Literal
        written: Any = _OPTION_WRITTEN_AS.get(kind, Annotated[str, _WORD] if is_choice else None)
        if written is not None and not OPTIONS[name].per_call:
            fields[name] = (written | None, None)
    return create_model(options.__name__, __base__=_OptionsTable, **fields)


SettingsTable: Any = _options_table(Settings)  # A provider's `defaults`.
DefaultsTable: Any = _options_table(Options)  # The client's.


class ProviderTable(Table):
    model: Annotated[str, AfterValidator(check_spec)]
    name: str | None = None
    api_key_env: str | None = None
    base_url: Annotated[str, AfterValidator(lambda url: check_url(url, "base_url_env"))] | None = None
    base_url_env: str | None = None
    headers: Annotated[dict[str, str], AfterValidator(check_headers)] | None = None
    headers_env: dict[str, str] | None = None
    extra_body: Annotated[dict[str, Any], AfterValidator(check_body)] | None = None
    defaults: SettingsTable | None = None
    late_system: Annotated[Literal["user", "native", "hoist"], _WORD] | None = None
    limits: LimitsTable | None = None
    quirks: dict[str, Any] | None = None
    # Each of these is for some vendors only.
    num_ctx: Count | None = None
    quantize: str | None = None
    region: str | None = None
    profile: str | None = None
    project: str | None = None
    location: str | None = None
    api_version: str | None = None
    resource: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._not_both("base_url")
        for name in self.quirks or ():
            if name not in QUIRKS:
                raise ConfigProblem(f"unknown key{suggestion(name, list(QUIRKS))}", "quirks", name)
        return self


class PoolTable(Table):
    pool: Annotated[list[Annotated[ProviderTable, BeforeValidator(_parse_if_text)]], Field(min_length=1)]
    weights: list[Finite] | None = None


def _kind_of_entry(value: object) -> str:
    is_pool = isinstance(value, dict) and ("pool" in value or ("weights" in value and "model" not in value))
    return "<table>" if is_pool else "<plain>"


Entry = Annotated[
    Annotated[ProviderTable, _PLAIN] | Annotated[PoolTable, _TABLE],
    Discriminator(_kind_of_entry),
    BeforeValidator(_parse_if_text),
]
_Price = Annotated[
    Annotated[str, AfterValidator(check_spec), _PLAIN] | Annotated[PriceTable, _TABLE],
    Discriminator(lambda value: "<plain>" if isinstance(value, str) else "<table>"),
]


class KeysTable(Table):
    path: str


def _check_routes(routes: dict[str, Any]) -> dict[str, Any]:
    for name in routes:
        if name == "default":
            raise ConfigProblem("is the chain in `providers`; give this route another name", name)
        if not name.isprintable() or not name.strip() or "," in name:
            raise ConfigProblem("a route's name is printable text with no comma", name)
    return routes


def _as_chain(value: object) -> object:
    if isinstance(value, dict) and not value.keys() & {"model", "pool"}:
        raise ConfigProblem("must be a chain; put a name that has a dot in quotes")
    return [value] if isinstance(value, dict) else _split_if_text(value)


_Route = Annotated[list[Entry], Field(min_length=1), BeforeValidator(_as_chain)]


class Config(Table):
    providers: Annotated[list[Entry], BeforeValidator(_split_if_text)] | None = None
    limits: LimitsTable | None = None  # For each provider that has none of its own.
    timeout: Timeout | None = None
    retries: Annotated[int, Field(ge=0), _NUMBER] | None = None
    breaker: Annotated[Annotated[bool, _PLAIN] | Annotated[BreakerTable, _TABLE], _BY_SHAPE] | None = None
    defaults: DefaultsTable | None = None
    prices: dict[str, _Price] | None = None
    engine: Annotated[Literal["aiohttp", "httpx"], _WORD] | None = None
    max_connections: Count | None = None
    allow_private_hosts: Annotated[list[str], BeforeValidator(_split_if_text)] | None = None
    state: _State | None = None
    telemetry: bool | None = None
    hooks: Annotated[list[str], BeforeValidator(_split_if_text)] | None = None
    response_cache: CacheTable | None = None
    # Only the gateway reads these two.
    routes: Annotated[dict[str, _Route], AfterValidator(_check_routes)] | None = None
    keys: KeysTable | None = None


SECTIONS: dict[str, type[Table]] = {
    "timeout": TimeoutTable,
    "breaker": BreakerTable,
    "limits": LimitsTable,
    "defaults": DefaultsTable,
    "state": StateTable,
    "response_cache": CacheTable,
}


def _advice(key: str, table: type[Table]) -> str:
    """The end of the error for an unknown key, which may be misspelt or in the wrong table."""
    if key in Config.model_fields:  # In TOML, every key below a heading belongs to that heading's table.
        return "; it belongs above the first table" + (", or in defaults" if key == "timeout" else "")
    for name, section in SECTIONS.items():
        if key in section.model_fields and name in table.model_fields:
            return f"; did you mean '{name}.{key}'?"
    if key in ProviderTable.model_fields:
        return "; it belongs in a provider's table"
    return suggestion(key, [*table.model_fields, *(["pool"] if table is ProviderTable else [])])
