"""Azure OpenAI and Claude on Microsoft Foundry, with Entra tokens from azure-identity."""

import copy
import inspect
import re
import time
from typing import Any, ClassVar, Self, Unpack
from urllib.parse import quote, unquote, urlsplit

from msgspec.structs import replace

from llmclient.clouds.base import UNSET_URL, Cloud, host_label, path_segment, setting
from llmclient.clouds.credentials import CloudAuthorizer, Identity, bearer, renewal_error, summary
from llmclient.errors import ConfigurationError, LlmError
from llmclient.formats.anthropic import Anthropic
from llmclient.formats.openai_chat import OpenAIChat
from llmclient.formats.openai_responses import OpenAIResponses
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.vendors import CLAUDE_HOME, OPENAI, USUAL_TIERS, Endpoint, Vendor
from llmclient.translate.quirks import ALL_MEDIA

_TOKEN_VARIABLE = "AZURE_OPENAI_AD_TOKEN"

AZURE = Vendor(
    "azure",
    "openai-responses",
    UNSET_URL,
    (_TOKEN_VARIABLE, "AZURE_OPENAI_API_KEY"),
    "AZURE_OPENAI_ENDPOINT",
    quirks={"service_tiers": USUAL_TIERS},
    home_quirks={"schema": OPENAI.home_quirks["schema"], "refuses": ("top_k",), "openai_items": True},
    other_hosts=r"[a-z0-9-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
    price_list="azure",
)
FOUNDRY = Vendor(
    "foundry",
    "anthropic",
    UNSET_URL,
    ("ANTHROPIC_FOUNDRY_API_KEY",),
    "ANTHROPIC_FOUNDRY_BASE_URL",
    quirks={"inline_bytes": {ALL_MEDIA: 24_000_000}},
    home_quirks=CLAUDE_HOME,
    other_hosts=AZURE.other_hosts,
    price_list="azure",
)


class AzureIdentity(Identity):
    """Entra tokens. `details` holds the token's scope, and the variable that could hold a key instead."""

    extra = "azure"
    modules = ("azure.identity",)
    variables = ("AZURE_", "IDENTITY_", "MSI_")
    _source: Any = None  # Kept once it has given a token.

    def fetch(self) -> tuple[Any, float]:
        from azure.identity import DefaultAzureCredential

        source = self._source or self.given or DefaultAzureCredential()
        token = source.get_token(self.details[0] or "")
        self._source = source
        return bearer(token.token), token.expires_on - time.time()

    def translate_error(self, error: Exception) -> LlmError:
        from azure.core.exceptions import ServiceRequestError, ServiceResponseError
        from azure.identity import CredentialUnavailableError

        # The default chain raises one error whether it found nothing or what it found failed.
        if self._source is None and (self.given is None or isinstance(error, CredentialUnavailableError)):
            return ConfigurationError(
                f"azure-identity found no working credentials: set {self.details[1]}, run `az login`, "
                f"or pass api_key= or credentials= ({summary(error)})"
            )
        cause = error.__cause__ or error
        status = getattr(error, "status_code", None) or 0
        return renewal_error(
            error, status >= 500 or isinstance(cause, ServiceRequestError | ServiceResponseError)
        )


class _Entra(Cloud):
    """An adapter that takes either an API key or a Microsoft Entra token."""

    scope: ClassVar[str]
    key_headers: ClassVar[tuple[str, ...]]

    def __init__(self, model: str, credentials: Any, **options: Unpack[ProviderOptions]) -> None:
        get_token = getattr(credentials, "get_token", None)
        if credentials is not None and (get_token is None or _is_async(credentials)):
            raise ConfigurationError(
                "credentials must come from azure.identity, and not from its aio package"
            )
        super().__init__(model, credentials, **options)

    def new_authorizer(self) -> CloudAuthorizer:
        return CloudAuthorizer(
            AzureIdentity(self._credentials, self.scope, self._base_vendor.key_variables[-1])
        )

    def auth_headers(self, key: str) -> dict[str, str]:
        return (
            Provider.auth_headers(self, key) if self.is_token(key) else dict.fromkeys(self.key_headers, key)
        )


def _is_async(credentials: Any) -> bool:
    return inspect.iscoroutinefunction(credentials.get_token) or hasattr(credentials, "__aenter__")


class _AzureOpenAI(_Entra):
    """The model is a deployment's name. With no `api_version`, the `/openai/v1` paths are used."""

    vendor = AZURE
    own_suffix = r"/openai(/v1|/deployments/[^/]+)?(/chat/completions|/responses)?"
    scope = "https://cognitiveservices.azure.com/.default"
    key_headers = ("api-key",)
    is_dated = False  # Whether it uses the older paths, which take a dated API version.

    def __init__(
        self,
        model: str,
        *,
        api_version: str | None = None,
        credentials: Any = None,
        **options: Unpack[ProviderOptions],
    ) -> None:
        self._version = setting(api_version)
        super().__init__(model, credentials, **options)

    def for_model(self, model: str) -> Self:
        other = copy.copy(self)
        # The portal's URL names one deployment. The others are beside it, in the same resource.
        other._given_url = self._given_url and re.sub(r"(?<=/openai)/deployments/[^?]*", "", self._given_url)
        return Provider.for_model(other, model)

    def keywords(self) -> dict[str, Any]:
        return {**super().keywords(), "api_version": self._version}

    def build_endpoint(self) -> Endpoint:
        endpoint = self.endpoint_at(UNSET_URL)
        if endpoint.base_url == UNSET_URL:
            self.missing = "has no endpoint: set AZURE_OPENAI_ENDPOINT, or pass base_url="
        given_path = urlsplit(setting(self._given_url, self._base_vendor.url_variable or "") or "").path
        named = re.search(r"/openai/deployments/([^/]+)", given_path)
        if named and unquote(named[1]) != self.model:
            raise ConfigurationError(f"the Azure URL names another deployment than {self.model!r}")
        says_v1 = re.search(r"/v1(/|$)", given_path) is not None
        version = self._version if says_v1 else setting(self._version, "OPENAI_API_VERSION")
        query = endpoint.query
        if version not in (None, "v1") and "api-version=" not in query:
            query = f"{query}&api-version={quote(version or '', '')}".lstrip("&")
        self.is_dated = not says_v1 and re.search(r"api-version=\d", query) is not None
        if not self.is_dated:
            root = "" if endpoint.base_url.endswith("/v1") else "/openai/v1"
        elif self.format == "openai-chat":
            root = f"/openai/deployments/{path_segment(self.model, 'deployment')}"
        else:
            root = "/openai"
        return replace(endpoint, base_url=endpoint.base_url + root, query=query)

    def address(self, path: str) -> str:
        """With a dated API version, `/models` is under the resource and `/embeddings` under a deployment."""
        url = super().address(path)
        if not self.is_dated or not path.startswith(("/models", "/embeddings")):
            return url
        deployment = f"/deployments/{path_segment(self.model, 'deployment')}"
        root = self.base_url.removesuffix(deployment) + (deployment if path == "/embeddings" else "")
        return root + url.removeprefix(self.base_url)

    def is_token(self, key: str) -> bool:
        return super().is_token(key) or key == setting(None, _TOKEN_VARIABLE)


class AzureChat(_AzureOpenAI, OpenAIChat):
    """Azure OpenAI through Chat Completions."""


class AzureResponses(_AzureOpenAI, OpenAIResponses):
    """Azure OpenAI through the Responses API."""


class Foundry(_Entra, Anthropic):
    """The model is the name of a deployment of Claude. `base_url` ends in `/anthropic`."""

    vendor = FOUNDRY
    scope = "https://ai.azure.com/.default"
    key_headers = ("x-api-key", "api-key")

    def __init__(
        self,
        model: str,
        *,
        resource: str | None = None,
        credentials: Any = None,
        **options: Unpack[ProviderOptions],
    ) -> None:
        if resource is not None and options.get("base_url") is not None:
            raise ConfigurationError("give resource or base_url, not both")
        self._resource = setting(resource)
        super().__init__(model, credentials, **options)

    def build_endpoint(self) -> Endpoint:
        resource = setting(self._resource, "ANTHROPIC_FOUNDRY_RESOURCE")
        home = f"https://{host_label(resource, 'resource')}.services.ai.azure.com" if resource else UNSET_URL
        endpoint = self.endpoint_at(
            home, url_variable=None if self._resource else self._base_vendor.url_variable
        )
        if endpoint.base_url == UNSET_URL:
            self.missing = "has no resource: set ANTHROPIC_FOUNDRY_RESOURCE, or pass resource= or base_url="
        is_bare = endpoint.at_home and endpoint.base_url.endswith(endpoint.host)
        return replace(endpoint, base_url=f"{endpoint.base_url}/anthropic") if is_bare else endpoint
