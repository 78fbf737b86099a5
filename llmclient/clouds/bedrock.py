"""Amazon Bedrock: AWS credentials and SigV4 from botocore, finding the region, and the adapter."""

import configparser
import contextlib
import copy
import functools
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack
from urllib.parse import quote

import msgspec

from llmclient import codec
from llmclient.clouds.base import UNSET_URL, Cloud, host_label, is_on, path_segment, setting
from llmclient.clouds.credentials import CloudAuthorizer, Identity, renewal_error
from llmclient.core.http import HttpRequest, is_header_value
from llmclient.core.settings import merge
from llmclient.errors import ConfigurationError, LlmError
from llmclient.formats.bedrock import Converse
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.lookups.counting import Counter, counter, only
from llmclient.providers.lookups.embedding import Embedded, Embedder, embedder, finite
from llmclient.providers.vendors import Endpoint, Vendor

_NO_CREDENTIALS = (
    "bedrock has no credentials: set AWS_BEARER_TOKEN_BEDROCK, give botocore's chain some "
    "(AWS_ACCESS_KEY_ID, AWS_PROFILE or a role), or pass api_key= or credentials="
)

# This is strict, because anyone can own a host such as `NAME.s3-...amazonaws.com`.
_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"
_IN_HOST = re.compile(rf"bedrock-runtime(?:-fips)?\.({_REGION})\.")
_IN_ARN = re.compile(r"arn:[^:]*:[^:]*:([^:]+):")
# For each prefix of a region's name, its usual domain and its dual-stack domain.
_DOMAINS = {
    "cn-": ("amazonaws.com.cn", "api.amazonwebservices.com.cn"),
    "eusc-": ("amazonaws.eu", "api.amazonwebservices.eu"),
    "": ("amazonaws.com", "api.aws"),
}
_ANY_DOMAIN = "|".join(re.escape(domain) for pair in _DOMAINS.values() for domain in pair)

BEDROCK = Vendor(
    "bedrock",
    "bedrock",
    UNSET_URL,
    ("AWS_BEARER_TOKEN_BEDROCK",),
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
    other_hosts=f"{_IN_HOST.pattern}({_ANY_DOMAIN})",
    quirks={"inline_bytes": {"image/.+": 3_932_160, "video/.+": 19_660_800}},
    price_list="aws",
)


class AwsIdentity(Identity):
    """AWS credentials from botocore. `details` holds the profile's name."""

    extra = "bedrock"
    modules = ("botocore",)
    variables = ("AWS_",)
    _source: Any = None

    def fetch(self) -> tuple[Any, float]:
        import botocore.session

        _signer()  # This imports botocore's signer now, while we are off the event loop.
        if self._source is None:
            found = self.given or botocore.session.Session(profile=self.details[0])
            self._source = found.get_credentials() if hasattr(found, "get_credentials") else found
        source = self._source
        if source is None:
            raise ConfigurationError(_NO_CREDENTIALS)
        keys = source.get_frozen_credentials()
        if not (
            keys.access_key and keys.secret_key and is_header_value(keys.access_key + (keys.token or ""))
        ):
            self._source = None
            raise ConfigurationError("the AWS credentials are empty, or have a character that no key has")
        if not hasattr(source, "refresh_needed"):
            return keys, math.inf
        # botocore tells only whether credentials last a given time. It renews them in their last 15 minutes.
        return keys, next((seconds for seconds in (900, 300, 60) if not source.refresh_needed(seconds)), 0)

    def translate_error(self, error: Exception) -> LlmError:
        from botocore import exceptions as aws

        wrong = aws.ProfileNotFound, aws.PartialCredentialsError, aws.ConfigParseError, aws.InvalidConfigError
        if isinstance(error, (*wrong, aws.NoRegionError, aws.MissingDependencyException)):
            return ConfigurationError(f"the AWS credentials are set up wrongly: {error}")
        if isinstance(error, aws.NoCredentialsError | aws.SSOTokenLoadError | FileNotFoundError):
            return ConfigurationError(f"{_NO_CREDENTIALS} ({type(error).__name__})")
        if isinstance(error, aws.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
            return renewal_error(error, status >= 500 or "Throttl" in str(error))
        transient = aws.ConnectionError, aws.HTTPClientError, aws.CredentialRetrievalError
        return renewal_error(error, isinstance(error, transient))


class SigV4(CloudAuthorizer):
    """Signs each request with AWS Signature Version 4."""

    def __init__(self, identity: AwsIdentity, region: str | None) -> None:
        super().__init__(identity)
        self._region = region

    def check(self, feature: str) -> None:
        super().check(feature)
        if self._region is None:
            raise ConfigurationError("bedrock has no region to sign for: set AWS_REGION, or pass region=")

    async def authorize(self, request: HttpRequest) -> None:
        keys = await self.credential()
        from botocore.awsrequest import AWSRequest

        signed = AWSRequest(request.method, request.url, request.headers, request.body)
        _signer()(keys, "bedrock", self._region).add_auth(signed)
        request.headers.update({name.lower(): value for name, value in signed.headers.items()})


class _Unlogged(str):
    """A string that hides its text when a log formats it."""

    def __str__(self) -> str:
        return "(not shown)"


@functools.cache
def _signer() -> Any:
    from botocore.auth import SigV4Auth

    class Signer(SigV4Auth):  # type: ignore[misc]
        def canonical_request(self, request: Any) -> str:
            # botocore writes this to its debug log, and it holds the session token.
            return _Unlogged(super().canonical_request(request))

    return Signer


def is_session(credentials: Any) -> bool:
    return hasattr(credentials, "get_credentials")


def session_region(session: Any) -> str | None:
    """The region of a boto3 or botocore session. None for anything else."""
    if not is_session(session):
        return None
    # A session whose profile or files are wrong raises here. Signing in reports that, with the reason.
    with contextlib.suppress(Exception):
        if hasattr(session, "get_config_variable"):
            return setting(session.get_config_variable("region"))
        return setting(session.region_name)
    return None


def profile_region(profile: str | None) -> str | None:
    """The region in a profile's files.

    They are read without botocore, which is slow to import and which a Bedrock API key does not need.
    """
    profile = setting(profile, "AWS_DEFAULT_PROFILE", "AWS_PROFILE") or "default"
    # As in botocore, the credentials file wins over the config file.
    if region := _regions("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials").get(profile):
        return region
    for section, region in reversed(_regions("AWS_CONFIG_FILE", "~/.aws/config").items()):
        with contextlib.suppress(ValueError):  # The section's name has an unclosed quote.
            if section == profile == "default" or shlex.split(section) == ["profile", profile]:
                return region or None
    return None


def _regions(variable: str, usual_path: str) -> dict[str, str]:
    """The region in each section of a file. A file that is missing or damaged names none."""
    path = os.path.expanduser(os.path.expandvars(os.environ.get(variable, usual_path)))
    try:
        status = os.stat(path)
        return _parse_regions(path, status.st_mtime_ns, status.st_size) if os.path.isfile(path) else {}
    except (OSError, ValueError, configparser.Error):
        return {}


@functools.lru_cache(maxsize=8)
def _parse_regions(path: str, *version: int) -> dict[str, str]:
    """Parse a file once for each `version`, since a chain that is given per call asks at every call."""
    parser = configparser.RawConfigParser()
    parser.read(path)
    return {section: parser[section].get("region", "") for section in parser.sections()}


class Bedrock(Cloud, Converse):
    """A model id, inference profile or ARN on Amazon Bedrock. `base_url` is the bare origin.

    `api_key` is a Bedrock API key. Without one, requests are signed with `credentials` (botocore credentials,
    or a boto3 or botocore session), the named `profile`, or what botocore's chain finds.
    """

    vendor = BEDROCK
    region: str | None

    def __init__(
        self,
        model: str,
        *,
        region: str | None = None,
        profile: str | None = None,
        credentials: Any = None,
        **options: Unpack[ProviderOptions],
    ) -> None:
        if credentials is not None:
            if profile is not None:
                raise ConfigurationError("give profile or credentials, not both")
            if not (
                hasattr(credentials, "get_frozen_credentials") or hasattr(credentials, "get_credentials")
            ):
                raise ConfigurationError("credentials must be botocore credentials, or a session")
        self._given_region = setting(region)
        self._identity = credentials, setting(profile)
        super().__init__(model, credentials or self._identity[1], **options)

    def for_model(self, model: str) -> Self:
        other = copy.copy(self)
        if _IN_ARN.match(self.model) and not _IN_ARN.match(model):
            other._given_region = self.region  # Only the ARN may have named it.
        return Provider.for_model(other, model)

    def keywords(self) -> dict[str, Any]:
        credentials, profile = self._identity
        own = {"region": self._given_region, "credentials": credentials, "profile": profile}
        return {**super().keywords(), **own}

    def build_endpoint(self) -> Endpoint:
        path_segment(self.model, "model id")
        variables = self._base_vendor.url_variable or "", "AWS_ENDPOINT_URL"
        variable = next((name for name in variables if setting(None, name)), None)
        if is_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
            variable = None
        # A regional host and an ARN each work in one region only, whatever the environment's default is.
        named = _IN_HOST.search(self.endpoint_at(UNSET_URL, url_variable=variable).host) or _IN_ARN.match(
            self.model
        )
        region = self._given_region or (named[1] if named else self._default_region())
        self.region = region and host_label(region, "region")
        endpoint = self.endpoint_at(
            _default_url(self.region) if self.region else UNSET_URL, url_variable=variable
        )
        if endpoint.base_url == UNSET_URL:
            self.missing = "has no region: set AWS_REGION or the AWS profile's region, or pass region="
        return endpoint

    def _default_region(self) -> str | None:
        credentials, profile = self._identity
        region = setting(session_region(credentials), "AWS_REGION", "AWS_DEFAULT_REGION")
        # A session has looked in its own profile, and another profile's region is not meant for it.
        return region if region or is_session(credentials) else profile_region(profile)

    def new_authorizer(self) -> SigV4:
        return SigV4(AwsIdentity(*self._identity), self.region)


def _default_url(region: str) -> str:
    domains = next(pair for start, pair in _DOMAINS.items() if region.startswith(start))
    fips = "-fips" if is_on("AWS_USE_FIPS_ENDPOINT") else ""
    return f"https://bedrock-runtime{fips}.{region}.{domains[is_on('AWS_USE_DUALSTACK_ENDPOINT')]}"


class BedrockEmbedder(Embedder):
    """Embedding has no common call on Bedrock, so each family of models is sent a body of its own."""

    def __init__(self, provider: Provider, family: str) -> None:
        super().__init__(provider)
        self._family = family
        self.most_texts = 96 if family == "cohere" else 1

    def path(self) -> str:
        return f"/model/{quote(self.provider.model, safe='')}/invoke"

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        def sized(name: str) -> dict[str, int]:
            return {} if dimensions is None else {name: dimensions}

        body: dict[str, Any]
        if self._family == "titan":
            body = {"inputText": texts[0], **sized("dimensions")}
        elif self._family == "cohere":
            body = {
                "texts": texts,
                "input_type": "search_document",
                "truncate": "NONE",
                **sized("output_dimension"),
            }
        else:
            text = {"truncationMode": "NONE", "value": texts[0]}
            settings = {"embeddingPurpose": "GENERIC_INDEX", "text": text, **sized("embeddingDimension")}
            body = {"taskType": "SINGLE_EMBEDDING", "singleEmbeddingParams": settings}
        return merge(body, extra)

    def read(self, data: bytes) -> Embedded:
        reply = codec.decode(data, codec.OBJECT)
        if self._family == "titan":
            found = [reply["embedding"]]
        elif self._family == "cohere":
            found = (
                reply["embeddings"]["float"] if isinstance(reply["embeddings"], dict) else reply["embeddings"]
            )
        else:
            found = [item["embedding"] for item in reply["embeddings"]]
        tokens = msgspec.convert(reply.get("inputTextTokenCount"), int | None)
        return Embedded([finite(vector) for vector in msgspec.convert(found, list[list[float]])], tokens)


@embedder.register
def _embedder(provider: Bedrock) -> Embedder | None:
    family = re.search(r"(titan)-embed-(?:text|g1)|(cohere)\.embed|(nova).*embeddings", provider.model)
    return BedrockEmbedder(provider, family[family.lastindex or 0]) if family else None


@counter.register
def _counter(provider: Bedrock) -> Counter:
    """It takes a foundation model's id, and refuses that of an inference profile."""
    model = re.sub(r"^(arn:.*:inference-profile/)?(us|us-gov|eu|apac|jp|au|ca|global)\.", "", provider.model)
    fields = only("messages system toolConfig additionalModelRequestFields")
    path = f"/model/{quote(model, safe='')}/count-tokens"
    return Counter(path, lambda chat: {"input": {"converse": fields(chat)}}, "inputTokens")
