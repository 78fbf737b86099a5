"""Microsoft Entra tokens, from azure-identity."""

import time
from typing import Any

from llmclient.clouds.identity import Identity, bearer, not_renewed, summary
from llmclient.errors import ConfigurationError, LlmError


class AzureIdentity(Identity):
    """Its details are the token's scope, and the variable that would hold a key instead."""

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

    def explain(self, error: Exception) -> LlmError:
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
        return not_renewed(
            error, status >= 500 or isinstance(cause, ServiceRequestError | ServiceResponseError)
        )
