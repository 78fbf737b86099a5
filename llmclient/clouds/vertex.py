"""Gemini and Claude on Google's Vertex AI, with OAuth tokens from google-auth."""

import copy
import math
import re
import time
from collections.abc import Mapping, Sequence
from datetime import UTC
from typing import Any, ClassVar, Self, Unpack

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.clouds.base import Cloud, host_label, is_on, path_segment, setting
from llmclient.clouds.credentials import CloudAuthorizer, Identity, bearer, renewal_error
from llmclient.core.http import HttpRequest
from llmclient.errors import ConfigurationError, ContextLengthError, LlmError
from llmclient.formats.anthropic import Anthropic
from llmclient.formats.gemini import Gemini
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.lookups.counting import Counter, counter, only
from llmclient.providers.lookups.embedding import Embedded, Embedder, embedder, finite
from llmclient.providers.vendors import VENDORS, Endpoint, Vendor
from llmclient.translate.quirks import ALL_MEDIA
from llmclient.translate.request import Request

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_QUOTA = "x-goog-user-project"
_TIER = "x-vertex-ai-llm-shared-request-type"

# Matches a model id, with any part of its full resource name before it.
_NAME = re.compile(
    r"(projects/(?P<project>[^/]+)/locations/(?P<region>[^/]+)/)?"
    r"((?P<own>endpoints|models)/|(publishers/)?(?P<publisher>[a-z0-9-]+)/(models/)?)?(?P<id>.+)",
    re.DOTALL,
)
_IN_HOST = re.compile(r"([a-z0-9-]+)-aiplatform\.googleapis\.com|aiplatform\.(us|eu)\.rep\.googleapis\.com")

GEMINI = Vendor(
    "vertex",
    "gemini",
    "https://aiplatform.googleapis.com",
    url_variable="GOOGLE_VERTEX_BASE_URL",
    other_hosts=rf"{_IN_HOST.pattern}|aiplatform\.googleapis\.com",
    quirks={"lacks": ("list_models",)},
    price_list="google",
)
CLAUDE = replace(
    GEMINI,
    format="anthropic",
    url_variable="ANTHROPIC_VERTEX_BASE_URL",
    quirks={
        "lacks": ("list_models",),
        "body": {"anthropic_version": "vertex-2023-10-16"},
        "media_urls": "",
        "inline_bytes": {"image/.+": 7_864_320, ALL_MEDIA: 22_500_000},
    },
)


class GoogleIdentity(Identity):
    """OAuth tokens from google-auth."""

    extra = "vertex"
    modules = ("google.auth", "requests")
    variables = ("GOOGLE_", "CLOUDSDK_", "GCE_")
    _source: Any = None

    def fetch(self) -> tuple[Any, float]:
        import google.auth
        from google.auth.credentials import with_scopes_if_required
        from google.auth.transport.requests import Request

        if self._source is None:
            found = self.given or google.auth.default(scopes=_SCOPES)[0]
            self._source = with_scopes_if_required(found, _SCOPES)
        source = self._source
        if not source.valid:
            source.refresh(Request())
        headers = bearer(source.token)
        if source.quota_project_id:
            headers[_QUOTA] = source.quota_project_id
        expiry = source.expiry  # In UTC, with no zone.
        return headers, math.inf if expiry is None else expiry.replace(tzinfo=UTC).timestamp() - time.time()

    def translate_error(self, error: Exception) -> LlmError:
        from google.auth.exceptions import DefaultCredentialsError, TransportError

        if isinstance(error, DefaultCredentialsError) or self._source is None:
            why = error.args[0] if isinstance(error, DefaultCredentialsError) else type(error).__name__
            return ConfigurationError(
                "vertex has no credentials: set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth "
                f"application-default login`, or pass credentials= ({why})"
            )
        return renewal_error(error, isinstance(error, TransportError) or getattr(error, "retryable", False))


class GoogleToken(CloudAuthorizer):
    """Adds the OAuth token to a request and, if asked, the project that pays for its quota."""

    def __init__(self, identity: GoogleIdentity, with_quota: bool) -> None:
        super().__init__(identity)
        self._with_quota = with_quota

    async def authorize(self, request: HttpRequest) -> None:
        headers = await self.credential()
        request.headers["authorization"] = headers["authorization"]
        if self._with_quota and _QUOTA in headers:
            request.headers.setdefault(_QUOTA, headers[_QUOTA])


class _Vertex(Cloud):
    """The project and the region are part of `base_url`, which keys limits, health and signatures."""

    own_suffix = r"/v1(beta1)?"
    publisher: ClassVar[str]
    project_variables: ClassVar[tuple[str, ...]] = ("GOOGLE_CLOUD_PROJECT",)
    region_variables: ClassVar[tuple[str, ...]] = ("GOOGLE_CLOUD_LOCATION",)

    def __init__(
        self,
        model: str,
        *,
        project: str | None = None,
        region: str | None = None,
        location: str | None = None,
        credentials: Any = None,
        **options: Unpack[ProviderOptions],
    ) -> None:
        if credentials is not None and not hasattr(credentials, "refresh"):
            raise ConfigurationError("credentials must be google-auth credentials")
        if region and location and region != location:
            raise ConfigurationError("location is another name for region: give one of them")
        self._given = setting(project), setting(region or location)
        super().__init__(model, credentials, **options)

    def for_model(self, model: str) -> Self:
        other = copy.copy(self)
        # The project and the region are carried over. They may have come from this model's resource name, or
        # from a variable that only its format reads.
        if "/projects/" in self.base_url:
            other._given = self.read_settings()
        return Provider.for_model(other, model)

    def keywords(self) -> dict[str, Any]:
        return {**super().keywords(), "project": self._given[0], "region": self._given[1]}

    def read_settings(self) -> tuple[str | None, str | None]:
        """Return the project and the region, and set `model_path`."""
        name = _NAME.fullmatch(self.model)
        assert name is not None
        is_own = name["own"] == "endpoints" or (name["own"] and name["project"])
        folder = name["own"] if is_own else f"publishers/{name['publisher'] or self.publisher}/models"
        self.model_path = f"{folder}/{path_segment(name['id'], 'model id', '@')}"
        in_host = _IN_HOST.fullmatch(self.endpoint_at(self._base_vendor.base_url).host)
        project = setting(name["project"] or self._given[0], *self.project_variables)
        region = name["region"] or self._given[1] or (in_host and (in_host[1] or in_host[2]))
        region = setting(region, *self.region_variables)
        return project or getattr(self._credentials, "project_id", None), region and host_label(
            region, "region"
        )

    def in_project(self, version: str, project: str | None, region: str | None) -> Endpoint:
        if not region:
            self.missing = f"has no region: set {self.region_variables[0]}, or pass region="
        if not project:
            self.missing = f"has no project: set {self.project_variables[0]}, or pass project="
        endpoint = self.endpoint_at(_default_url(region))
        path = f"/{version}/projects/{path_segment(project or '-', 'project', ':')}/locations/{region or '-'}"
        return replace(endpoint, base_url=endpoint.base_url + path)

    def new_authorizer(self) -> GoogleToken:
        # Of the official SDKs, only Google's names the quota project.
        return GoogleToken(GoogleIdentity(self._credentials), with_quota=self.publisher == "google")


class VertexGemini(_Vertex, Gemini):
    vendor = GEMINI
    publisher = "google"

    def build_endpoint(self) -> Endpoint:
        project, region = self.read_settings()
        version = setting(None, "GOOGLE_GENAI_API_VERSION") or "beta"
        version = "v1beta1" if version in ("beta", "v1beta") else host_label(version, "API version")
        # The environment's key is the Gemini API's, unless the environment says that it is for Vertex.
        for_vertex = is_on("GOOGLE_GENAI_USE_ENTERPRISE") or is_on("GOOGLE_GENAI_USE_VERTEXAI")
        variables = VENDORS["gemini"].key_variables if for_vertex and self._credentials is None else ()
        if self.api_key is not None:
            key_alone = not (project and (any(self._given) or self._may_be_token()))
        else:
            key_alone = not project and bool(setting(None, *variables))
        if not key_alone:
            return self.in_project(version, project, region or "global")
        endpoint = self.endpoint_at(
            _default_url(self._given[1] and region), key_variables=variables
        )  # Express mode.
        return replace(endpoint, base_url=f"{endpoint.base_url}/{version}")

    def _may_be_token(self) -> bool:
        return not isinstance(self.api_key, str) or self.is_token(self.api_key.strip())

    def path(self, request: Request) -> str:
        return (
            f"/{self.model_path}:{'streamGenerateContent?alt=sse' if request.stream else 'generateContent'}"
        )

    def body(self, request: Request) -> dict[str, Any]:
        """Vertex reads the service tier from a header, and refuses the Gemini API's field."""
        body = super().body(request)
        if (tier := body.pop("serviceTier", "standard")) != "standard":
            request.headers = {**request.headers, _TIER: tier}
        return body

    def auth_headers(self, key: str) -> dict[str, str]:
        return (Provider if self.is_token(key) else Gemini).auth_headers(self, key)


class VertexClaude(_Vertex, Anthropic):
    vendor = CLAUDE
    publisher = "anthropic"
    project_variables = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")
    region_variables = ("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")

    def build_endpoint(self) -> Endpoint:
        return self.in_project("v1", *self.read_settings())

    def path(self, request: Request) -> str:
        return f"/{self.model_path}:{'streamRawPredict' if request.stream else 'rawPredict'}"

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        del body["model"]
        return body

    def auth_headers(self, key: str) -> dict[str, str]:
        return Provider.auth_headers(self, key)


def _default_url(region: str | None) -> str:
    if region in ("us", "eu"):
        return f"https://aiplatform.{region}.rep.googleapis.com"
    return GEMINI.base_url if region in (None, "global") else f"https://{region}-aiplatform.googleapis.com"


class VertexEmbedder(Embedder):
    """Gemini models embed through `embedContent`, one text at a time, and the rest through `predict`."""

    def __init__(self, provider: VertexGemini) -> None:
        super().__init__(provider)
        self._resource = provider.model_path
        self._predicts = not re.search("gemini|maas", provider.model.rpartition("/")[2])
        self.most_texts, self.most_bytes = 250 if self._predicts else 1, 20_000

    def path(self) -> str:
        return f"/{self._resource}:{'predict' if self._predicts else 'embedContent'}"

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        size = {} if dimensions is None else {"outputDimensionality": dimensions}
        settings = {"autoTruncate": False, **size, **extra}
        if not self._predicts:
            return {"content": {"parts": [{"text": texts[0]}]}, "embedContentConfig": settings}
        # `extra_body` has the same names for every model, though `predict` wants two of them with each text.
        each = {own: settings.pop(name) for name, own in _IN_INSTANCE.items() if name in settings}
        return {"instances": [{"content": text, **each} for text in texts], "parameters": settings}

    def read(self, data: bytes) -> Embedded:
        reply = codec.decode(data, codec.OBJECT)
        if self._predicts:
            found = [prediction["embeddings"] for prediction in reply["predictions"]]
            counts = [embedding.get("statistics", {}).get("token_count") for embedding in found]
            was_cut = any([embedding.get("statistics", {}).get("truncated") for embedding in found])
        else:
            found, was_cut = [reply["embedding"]], bool(reply.get("truncated"))
            counts = [reply.get("usageMetadata", {}).get("promptTokenCount")]
        if was_cut:
            raise ContextLengthError("the model cut a text that is too long for it", code="prompt_truncated")
        vectors = [finite(msgspec.convert(embedding["values"], list[float])) for embedding in found]
        return Embedded(vectors, None if None in counts else int(sum(counts)))


_IN_INSTANCE = {"taskType": "task_type", "title": "title"}


@embedder.register
def _embedder(provider: VertexGemini) -> Embedder | None:
    return VertexEmbedder(provider) if re.search("embed|e5-|endpoints/", provider.model) else None


@counter.register
def _gemini_counter(provider: VertexGemini) -> Counter:
    fields = only("contents systemInstruction tools generationConfig")
    return Counter(f"/{provider.model_path}:countTokens", fields, "totalTokens")


@counter.register
def _claude_counter(provider: VertexClaude) -> Counter:
    """One route counts for every model, so the model is named in the body."""
    fields = only("anthropic_version messages system tools tool_choice thinking output_config cache_control")
    model = provider.model.rpartition("/")[2]
    path = "/publishers/anthropic/models/count-tokens:rawPredict"
    return Counter(path, lambda chat: {"model": model, **fields(chat)}, "input_tokens")
