"""The region of an AWS session or profile, and the place that another model of a cloud keeps."""

import subprocess
import sys

import botocore.session
import pytest
from botocore.credentials import Credentials

from llmclient import Bedrock, ConfigurationError, LlmClient, provider
from tests.support.converse import BEDROCK

CONFIG = """
[default]
region = ca-central-1
[profile  "night shift"]
region = ap-south-1
[profile moved]
region = us-west-1
[profile bare]
output = json
"""


@pytest.fixture
def profiles(tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(CONFIG)
    (tmp_path / ".aws/credentials").write_text("[moved]\nregion = sa-east-1\n")
    return tmp_path / ".aws"


@pytest.mark.parametrize(
    ("profile", "variables", "region"),
    [
        (None, {}, "ca-central-1"),
        ("night shift", {"AWS_PROFILE": "moved"}, "ap-south-1"),
        (None, {"AWS_PROFILE": "moved"}, "sa-east-1"),
        (None, {"AWS_PROFILE": "moved", "AWS_DEFAULT_PROFILE": "night shift"}, "ap-south-1"),
        ("moved", {"AWS_DEFAULT_REGION": "eu-north-1"}, "eu-north-1"),
        ("bare", {}, None),
    ],
)
def test_a_profiles_region_is_botocores(profiles, env, profile, variables, region):
    env(**variables)
    session = botocore.session.Session(profile=profile)
    ours = Bedrock("m", profile=profile).region, Bedrock("m", credentials=session).region
    assert ours == (region, region) and session.get_config_variable("region") == region


async def test_a_sessions_region_is_signed_for(serve, profiles, env):
    env(AWS_REGION="us-east-2")
    server, session = serve(BEDROCK.answer("Yes.")), botocore.session.Session()
    session.set_credentials("AKIDSESSION", "invented")
    session.set_config_variable("region", "eu-south-2")
    async with LlmClient(Bedrock("m", base_url=server.url, credentials=session)) as client:
        await client.generate("Hi")
        await client.generate("Hi", providers="bedrock:other")
    assert [request.path for request in server.requests] == ["/model/m/converse", "/model/other/converse"]
    for request in server.requests:
        assert "AKIDSESSION/" in request.headers["authorization"]
        assert "/eu-south-2/bedrock/" in request.headers["authorization"]
    assert Bedrock("m", credentials=session, region="eu-west-2").region == "eu-west-2"


def test_a_changed_or_damaged_file_is_noticed(profiles):
    assert Bedrock("m", credentials=Credentials("id", "invented")).region == "ca-central-1"
    (profiles / "config").write_text("region = nowhere")
    with pytest.raises(ConfigurationError, match="has no region"):
        LlmClient(Bedrock("m", api_key="key-1")).preview("Hi")


def test_a_profiles_region_needs_no_botocore(profiles):
    code = (
        "import sys; sys.modules['botocore'] = None; from llmclient import *; "
        "print(LlmClient(provider('bedrock:m', api_key='key-1')).preview('Hi')[0].url)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.startswith("https://bedrock-runtime.ca-central-1."), result.stderr


AZURE = "https://acme.openai.azure.com/openai"
IN_EUROPE = "https://europe-west4-aiplatform.googleapis.com/v1"


@pytest.mark.parametrize(
    ("own", "options", "spec", "start"),
    [
        ("bedrock:a", {"region": "eu-west-2"}, "bedrock:b", "https://bedrock-runtime.eu-west-2."),
        ("bedrock:arn:aws:bedrock:eu-west-3:1:x/a", {}, "bedrock:b", "https://bedrock-runtime.eu-west-3."),
        (
            "vertex:gemini-a",
            {"project": "acme", "location": "europe-west4"},
            "vertex:claude-b",
            f"{IN_EUROPE}/projects/acme/locations/europe-west4/publishers/anthropic/models/claude-b",
        ),
        (
            "vertex:projects/acme/locations/europe-west4/endpoints/1",
            {},
            "vertex:gemini-b",
            f"{IN_EUROPE}beta1/projects/acme/locations/europe-west4/publishers/google/models/gemini-b",
        ),
        ("azure:a", {"base_url": AZURE}, "azure-chat:b", f"{AZURE}/v1/chat/completions"),
        (
            "azure:a",
            {"base_url": f"{AZURE}/deployments/a/chat/completions?api-version=2025-01-01"},
            "azure:b",
            f"{AZURE}/deployments/b/chat/completions?api-version=2025-01-01",
        ),
        (
            "azure:a",
            {"base_url": AZURE, "api_version": "2025-01-01"},
            "azure-responses:b",
            f"{AZURE}/responses?api-version=2025-01-01",
        ),
        ("foundry:a", {"resource": "acme"}, "foundry:b", "https://acme.services.ai.azure.com/"),
    ],
)
def test_another_model_stays_in_the_same_place(env, own, options, spec, start):
    env(AWS_REGION="us-east-1", GOOGLE_CLOUD_PROJECT="other", GOOGLE_CLOUD_LOCATION="us-east5")
    [sent] = LlmClient(provider(own, **options)).preview("Hi", providers=spec)
    assert sent.url.startswith(start)


def test_two_profiles_are_a_choice():
    client = LlmClient([Bedrock(name, region="eu-west-2", profile=name) for name in "ab"])
    with pytest.raises(ConfigurationError, match="To choose"):
        client.preview("Hi", providers="bedrock:c")


def test_vertexs_other_format_does_not_go_round_a_gateway(env):
    env(GOOGLE_VERTEX_BASE_URL="https://gateway.example.com")
    client = LlmClient(provider("vertex:gemini-a", project="acme", region="eu"))
    with pytest.raises(ConfigurationError, match="ANTHROPIC_VERTEX_BASE_URL"):
        client.preview("Hi", providers="vertex:claude-b")
