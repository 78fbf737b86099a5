"""Google's OAuth tokens, from google-auth."""

import math
import time
from datetime import UTC
from typing import Any

from llmclient.clouds.identity import CloudAuthorizer, Identity, bearer, not_renewed
from llmclient.core.http import HttpRequest
from llmclient.errors import ConfigurationError, LlmError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_QUOTA = "x-goog-user-project"


class GoogleIdentity(Identity):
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

    def explain(self, error: Exception) -> LlmError:
        from google.auth.exceptions import DefaultCredentialsError, TransportError

        if isinstance(error, DefaultCredentialsError) or self._source is None:
            why = error.args[0] if isinstance(error, DefaultCredentialsError) else type(error).__name__
            return ConfigurationError(
                "vertex has no credentials: set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth "
                f"application-default login`, or pass credentials= ({why})"
            )
        return not_renewed(error, isinstance(error, TransportError) or getattr(error, "retryable", False))


class GoogleToken(CloudAuthorizer):
    def __init__(self, identity: GoogleIdentity, with_quota: bool) -> None:
        super().__init__(identity)
        self._with_quota = with_quota

    async def authorize(self, request: HttpRequest) -> None:
        headers = await self.credential()
        request.headers["authorization"] = headers["authorization"]
        if self._with_quota and _QUOTA in headers:
            request.headers.setdefault(_QUOTA, headers[_QUOTA])
