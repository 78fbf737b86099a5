import os
import socket

import pytest
from google.auth.compute_engine import _metadata

_CLOUDS = (
    "AWS_",
    "GOOGLE_",
    "GCE_",
    "GCLOUD_",
    "CLOUD",
    "AZURE_",
    "IDENTITY_",
    "MSI_",
    "ANTHROPIC_",
    "OPENAI_",
)


@pytest.fixture(autouse=True)
def no_real_cloud(clean_environment, trusted, monkeypatch, tmp_path):
    """No test may find the machine's credentials, or ask a metadata service for some."""
    for name in list(os.environ):
        if name.startswith(_CLOUDS):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr(_metadata, "_NO_GCE_CHECK", True)  # It reads that variable when it is imported.
    strayed, look_up = [], socket.getaddrinfo

    def loopback_only(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strayed.append(host)
            raise OSError("this test may reach only its own servers")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert strayed == []


@pytest.fixture
def env(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables
