"""The clients that are compared, and what each needs installed."""

from dataclasses import dataclass, field

from .drivers import API_KEY
from .workloads import Workload

OURS = "llmclient"
CHECKOUT = ("--editable", ".[numpy]")
OPENAI_VERSION = "3.77.0"
ANTHROPIC_VERSION = "2.25.0"
_ALL_BUT_BEDROCK = ("openai", "anthropic", "responses", "gemini")
_ALL = (*_ALL_BUT_BEDROCK, "bedrock")
_OPENAI = ("openai", "responses")
_PYDANTIC = "pydantic>=2,<3"  # For the drivers that must validate typed output themselves.
_GENAI = "google-genai==3.12.0"


@dataclass(frozen=True)
class Client:
    name: str
    driver: str  # a module in `drivers/`
    requirements: tuple[str, ...]
    formats: tuple[str, ...] = _ALL
    engine: str = "default"
    variables: dict[str, str] = field(default_factory=dict)
    only_blocks: bool = False  # it has no async interface
    no_private_ca: str = ""  # why it is expected to refuse the run's certificate

    @property
    def is_peer(self) -> bool:
        return self.requirements != CHECKOUT

    def runs(self, workload: Workload, wire: str) -> bool:
        """An SDK's aiohttp engine is for its async client only."""
        has_interface = not (workload.blocking and self.engine == "aiohttp")
        return has_interface and wire in self.formats and wire in workload.formats


_ROWS = [
    Client(OURS, "llmclient", CHECKOUT),
    Client("llmclient-httpx", "llmclient", CHECKOUT, engine="httpx"),
    Client("lm15", "lm15", ("lm15==1.5.0", _PYDANTIC), _ALL_BUT_BEDROCK),
    Client(
        "liter-llm",
        "liter_llm",
        ("liter-llm==2.4.0", _PYDANTIC),
        variables={"AWS_BEARER_TOKEN_BEDROCK": API_KEY},
    ),
    Client(
        "aimux",
        "aimux",
        ("arcships-aimux==0.5.0", _PYDANTIC),
        ("openai", "anthropic", "gemini", "bedrock"),
        only_blocks=True,
        no_private_ca="it trusts only the public roots that are compiled into it",
    ),
    Client("openai", "openai", (f"openai=={OPENAI_VERSION}",), _OPENAI),
    Client("openai-aiohttp", "openai", (f"openai[aiohttp]=={OPENAI_VERSION}",), _OPENAI, "aiohttp"),
    Client("anthropic", "anthropic", (f"anthropic=={ANTHROPIC_VERSION}",), ("anthropic",)),
    Client(
        "anthropic-aiohttp",
        "anthropic",
        (f"anthropic[aiohttp]=={ANTHROPIC_VERSION}",),
        ("anthropic",),
        "aiohttp",
    ),
    Client("google-genai", "google_genai", (_GENAI,), ("gemini",)),
    Client("botocore", "botocore", ("botocore==1.45.11",), ("bedrock",)),
    Client("aiobotocore", "botocore", ("aiobotocore==3.10.0",), ("bedrock",), "aiohttp"),
    Client(
        "pydantic-ai",
        "pydantic_ai",
        (
            "pydantic-ai-slim[openai,anthropic,google,bedrock]==2.85.0",
            _GENAI,
            f"openai=={OPENAI_VERSION}",
            f"anthropic=={ANTHROPIC_VERSION}",
        ),
        variables={"PYDANTIC_AI_NO_VERSION_CHECK": "1", "PYDANTIC_AI_NO_BANNER": "1"},
    ),
    Client(
        "litellm",
        "litellm",
        ("litellm==1.115.1", f"openai=={OPENAI_VERSION}"),
        variables={
            # Each of these tables is otherwise downloaded.
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
            "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
            "LITELLM_LOCAL_BLOG_POSTS": "True",
            "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
            # The default mode loads any `.env` file that it finds, keys included.
            "LITELLM_MODE": "PRODUCTION",
        },
    ),
]
CLIENTS = {client.name: client for client in _ROWS}
