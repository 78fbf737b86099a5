"""AWS credentials and SigV4, both from botocore."""

import functools
import math
from typing import Any

from llmclient.clouds.identity import CloudAuthorizer, Identity, not_renewed
from llmclient.core.http import HttpRequest, is_header_value
from llmclient.errors import ConfigurationError, LlmError

_NONE = (
    "bedrock has no credentials: set AWS_BEARER_TOKEN_BEDROCK, give botocore's chain some "
    "(AWS_ACCESS_KEY_ID, AWS_PROFILE or a role), or pass api_key= or credentials="
)


class AwsIdentity(Identity):
    """Its one detail is the profile's name."""

    extra = "bedrock"
    modules = ("botocore",)
    variables = ("AWS_",)
    _source: Any = None

    def fetch(self) -> tuple[Any, float]:
        import botocore.session

        _signer()  # Imported here, off the event loop.
        if self._source is None:
            found = self.given or botocore.session.Session(profile=self.details[0])
            self._source = found.get_credentials() if hasattr(found, "get_credentials") else found
        source = self._source
        if source is None:
            raise ConfigurationError(_NONE)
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

    def explain(self, error: Exception) -> LlmError:
        from botocore import exceptions as aws

        wrong = aws.ProfileNotFound, aws.PartialCredentialsError, aws.ConfigParseError, aws.InvalidConfigError
        if isinstance(error, (*wrong, aws.NoRegionError, aws.MissingDependencyException)):
            return ConfigurationError(f"the AWS credentials are set up wrongly: {error}")
        if isinstance(error, aws.NoCredentialsError | aws.SSOTokenLoadError | FileNotFoundError):
            return ConfigurationError(f"{_NONE} ({type(error).__name__})")
        if isinstance(error, aws.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
            return not_renewed(error, status >= 500 or "Throttl" in str(error))
        away = aws.ConnectionError, aws.HTTPClientError, aws.CredentialRetrievalError
        return not_renewed(error, isinstance(error, away))


class SigV4(CloudAuthorizer):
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
