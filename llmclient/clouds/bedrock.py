"""Amazon Bedrock."""

import copy
import re
from typing import Any, Self, Unpack

from llmclient.clouds.aws_identity import AwsIdentity, SigV4
from llmclient.clouds.aws_region import is_session, profile_region, session_region
from llmclient.clouds.base import NOWHERE, Cloud, is_on, label, segment, setting
from llmclient.errors import ConfigurationError
from llmclient.formats.bedrock import Converse
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.vendors import Endpoint, Vendor

_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"  # Strict, since anyone can name a bucket at `NAME.s3-...`.
_IN_HOST = re.compile(rf"bedrock-runtime(?:-fips)?\.({_REGION})\.")
_IN_ARN = re.compile(r"arn:[^:]*:[^:]*:([^:]+):")
# By how a region's name begins: the usual domain, and the one with IPv6.
_DOMAINS = {
    "cn-": ("amazonaws.com.cn", "api.amazonwebservices.com.cn"),
    "eusc-": ("amazonaws.eu", "api.amazonwebservices.eu"),
    "": ("amazonaws.com", "api.aws"),
}
_ANY_DOMAIN = "|".join(re.escape(domain) for pair in _DOMAINS.values() for domain in pair)

BEDROCK = Vendor(
    "bedrock",
    "bedrock",
    NOWHERE,
    ("AWS_BEARER_TOKEN_BEDROCK",),
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
    other_hosts=f"{_IN_HOST.pattern}({_ANY_DOMAIN})",
    price_list="aws",
)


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

    def place(self) -> Endpoint:
        segment(self.model, "model id")
        variables = self._row.url_variable or "", "AWS_ENDPOINT_URL"
        variable = next((name for name in variables if setting(None, name)), None)
        if is_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
            variable = None
        # A regional host and an ARN each work in one region only, whatever the environment's default is.
        named = _IN_HOST.search(self.at(NOWHERE, url_variable=variable).host) or _IN_ARN.match(self.model)
        region = self._given_region or (named[1] if named else self._usual_region())
        self.region = region and label(region, "region")
        endpoint = self.at(_home(self.region) if self.region else NOWHERE, url_variable=variable)
        if endpoint.base_url == NOWHERE:
            self.missing = "has no region: set AWS_REGION or the AWS profile's region, or pass region="
        return endpoint

    def _usual_region(self) -> str | None:
        credentials, profile = self._identity
        region = setting(session_region(credentials), "AWS_REGION", "AWS_DEFAULT_REGION")
        # A session has looked in its own profile, and another profile's region is not meant for it.
        return region if region or is_session(credentials) else profile_region(profile)

    def new_authorizer(self) -> SigV4:
        return SigV4(AwsIdentity(*self._identity), self.region)


def _home(region: str) -> str:
    domains = next(pair for start, pair in _DOMAINS.items() if region.startswith(start))
    fips = "-fips" if is_on("AWS_USE_FIPS_ENDPOINT") else ""
    return f"https://bedrock-runtime{fips}.{region}.{domains[is_on('AWS_USE_DUALSTACK_ENDPOINT')]}"
