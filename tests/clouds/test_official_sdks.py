"""A request has the URL, headers and signature that the cloud's own SDK gives the same request."""

import datetime
import ssl

import anthropic
import botocore.auth
import botocore.credentials
import botocore.loaders
import botocore.session
import httpx
import openai
import pytest
import trustme
from azure.core.credentials import AccessToken
from botocore.awsrequest import AWSRequest
from google import genai
from google.oauth2.credentials import Credentials

from llmclient import Bedrock, LlmClient, provider
from tests.support.calls import ask
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, RESPONSES
from tests.support.threaded import make_client

HEADERS = "host content-type authorization api-key x-api-key x-goog-api-key x-goog-user-project".split()
HEADERS += ["x-amz-date", "x-amz-security-token"]
HI = [{"role": "user", "content": "Hi"}]
TURNS = [{"role": "user", "content": [{"text": "Hi"}]}]
LOADER = botocore.loaders.Loader()  # Shared, because it reads megabytes of JSON.
BEDROCK_MODELS = [
    "global.amazon.nova-2-lite-v1:0",
    "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2c3",
    "odd ?#%2F/../né",
]


def essentials(request):
    return request.method, request.path, {name: request.headers.get(name) for name in HEADERS}


async def same(server, ours, stream=False, **options):
    """Checks our request against the one that the server has just had, and gives both bodies."""
    async with make_client(ours, retries=0, **options) as client:
        assert (await ask(client, stream=stream)).content == "Yes."
    theirs, mine = server.requests
    assert essentials(mine) == essentials(theirs)
    return mine.json, theirs.json


class Entra:
    def get_token(self, *scopes, **more):
        self.scopes = scopes
        return AccessToken("entra-token", 2**33)


def bedrock_client(region=None):
    session = botocore.session.Session()
    session.register_component("data_loader", LOADER)
    return session.create_client("bedrock-runtime", region)


def converse(model, stream):
    client = bedrock_client()

    def compact(request, **more):  # The signature covers the body, and ours has no spaces in it.
        request.data = request.data.replace(b'": ', b'":').replace(b'", ', b'",')

    client.meta.events.register("before-sign", compact)
    if stream:
        list(client.converse_stream(modelId=model, messages=TURNS)["stream"])
    else:
        client.converse(modelId=model, messages=TURNS)
    client.close()


@pytest.mark.parametrize("model", BEDROCK_MODELS)
@pytest.mark.parametrize("extra", [{}, {"AWS_SESSION_TOKEN": "se/ss+ion="}])
@pytest.mark.rotate("engine")
async def test_bedrock(serve, env, monkeypatch, engine, stream, model, extra):
    server = serve(BEDROCK.answer("Yes."))
    env(AWS_ENDPOINT_URL_BEDROCK_RUNTIME=f"{server.url}/behind/", AWS_DEFAULT_REGION="eu-west-1")
    env(AWS_ACCESS_KEY_ID="AKIDINVENTED", AWS_SECRET_ACCESS_KEY="invented", **extra)
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: datetime.datetime(2027, 1, 2, 3, 4, 5))
    converse(model, stream)
    mine, theirs = await same(server, f"bedrock:{model}", stream, engine=engine)
    assert mine == theirs
    assert "Signature=" in server.requests[1].headers["authorization"]


async def test_bedrock_with_a_key(serve, env, tmp_path, stream):
    authority = trustme.CA()  # botocore sends a key over TLS only.
    theirs, ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    authority.configure_trust(ours)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = serve(BEDROCK.answer("Yes."), tls=theirs)
    env(AWS_ENDPOINT_URL=server.url, AWS_DEFAULT_REGION="eu-west-1", AWS_CA_BUNDLE=str(tmp_path / "ca.pem"))
    env(AWS_ACCESS_KEY_ID="AKIDINVENTED", AWS_SECRET_ACCESS_KEY="invented", AWS_BEARER_TOKEN_BEDROCK="key-1")
    converse("m", stream)
    async with httpx.AsyncClient(verify=ours) as http_client:
        await same(server, "bedrock:m", stream, http_client=http_client)
    assert server.requests[1].headers["authorization"] == "Bearer key-1"


async def test_the_signature_covers_the_users_headers_and_query_as_they_arrive(serve, engine, monkeypatch):
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: datetime.datetime(2027, 1, 2))
    server, keys = serve(BEDROCK.answer("Yes.")), botocore.credentials.Credentials("AKIDINVENTED", "invented")
    options = {"region": "us-east-1", "credentials": keys, "headers": {"X-Team": "a  b"}}
    async with make_client(
        Bedrock("m:0", base_url=f"{server.url}?team=a%20b", **options), engine=engine
    ) as client:
        await ask(client, "né 雪")
    [got] = server.requests
    signed = {name: got.headers[name] for name in ("host", "content-type", "x-team")}
    again = AWSRequest("POST", server.url + got.path, signed, got.body)
    botocore.auth.SigV4Auth(keys, "bedrock", "us-east-1").add_auth(again)
    assert again.headers["authorization"] == got.headers["authorization"]


@pytest.mark.parametrize("region", ["us-east-1", "us-gov-west-1", "cn-north-1", "eusc-de-east-1"])
@pytest.mark.parametrize("switch", ["AWS_UNUSED", "AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT"])
def test_bedrocks_hosts(env, region, switch):
    env(AWS_ACCESS_KEY_ID="AKIDINVENTED", AWS_SECRET_ACCESS_KEY="invented", **{switch: "true"})
    theirs = bedrock_client(region)
    sent = []

    def keep(request, **more):
        sent.append(request.url)
        raise InterruptedError  # Before anything is sent.

    theirs.meta.events.register("before-sign", keep)
    with pytest.raises(InterruptedError):
        theirs.converse(modelId="m", messages=TURNS)
    assert [LlmClient(Bedrock("m", region=region)).preview("Hi")[0].url] == sent


@pytest.mark.parametrize(
    "model",
    [
        "gemini-3.8-flash",
        "google/gemini-3.8-flash",
        "publishers/google/models/gemini-3.8-flash",
        "projects/other/locations/us-east5/endpoints/123",
    ],
)
async def test_gemini_on_vertex(serve, env, stream, model):
    server, credentials = serve(GEMINI.answer("Yes.")), Credentials("oauth-token", quota_project_id="payer")
    env(GOOGLE_VERTEX_BASE_URL=server.url, GOOGLE_CLOUD_PROJECT="acme", GOOGLE_CLOUD_LOCATION="europe-west4")
    where = {"project": "acme", "location": "europe-west4"}
    with genai.Client(vertexai=True, credentials=credentials, **where) as theirs:
        call = theirs.models.generate_content_stream if stream else theirs.models.generate_content
        list(call(model=model, contents="Hi"))
    mine, theirs = await same(server, provider(f"vertex:{model}", credentials=credentials), stream)
    assert mine["contents"] == theirs["contents"]


@pytest.mark.parametrize("where", [{}, {"project": "acme", "location": "global"}])
async def test_gemini_on_vertex_with_a_key(serve, where):
    server = serve(GEMINI.answer("Yes."))
    with genai.Client(
        vertexai=True, api_key="key-1", http_options={"base_url": server.url}, **where
    ) as theirs:
        theirs.models.generate_content(model="gemini-x", contents="Hi")
    await same(server, provider("vertex:gemini-x", api_key="key-1", base_url=server.url, **where))


def message(client, model, stream):
    with client:
        list(client.messages.create(model=model, messages=HI, max_tokens=16384, stream=stream))


async def test_claude_on_vertex(serve, env, stream):
    server, credentials = (
        serve(ANTHROPIC.answer("Yes.")),
        Credentials("oauth-token", quota_project_id="payer"),
    )
    env(
        ANTHROPIC_VERTEX_BASE_URL=f"{server.url}/v1",
        ANTHROPIC_VERTEX_PROJECT_ID="a.com:b",
        CLOUD_ML_REGION="eu",
    )
    message(anthropic.AnthropicVertex(credentials=credentials), "claude-haiku-4-5@20251001", stream)
    ours = provider("vertex:claude-haiku-4-5@20251001", credentials=credentials)
    mine, theirs = await same(server, ours, stream)
    # The SDK's later version refuses sampling settings on every model.
    assert {"stream": False, **mine} == {**theirs, "anthropic_version": "vertex-2023-10-16"}


@pytest.mark.parametrize("region", ["global", "us", "eu", "asia-east1"])
def test_vertexs_hosts(region):
    credentials = Credentials("oauth-token")
    claude = anthropic.AnthropicVertex(region=region, project_id="p", credentials=credentials)
    gemini = genai.Client(vertexai=True, location=region, project="p", credentials=credentials)
    for model, theirs in [
        ("claude-x", claude.base_url),
        ("gemini-x", gemini._api_client._http_options.base_url),
    ]:
        assert provider(f"vertex:{model}", project="p", region=region).base_url.startswith(str(theirs))


@pytest.mark.parametrize("variable", ["AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"])
@pytest.mark.parametrize("deployment", ["prod-7", "a/b ?#é"])
async def test_azure_with_a_dated_version(serve, env, stream, variable, deployment):
    server = serve(CHAT.answer("Yes."))
    env(
        AZURE_OPENAI_ENDPOINT=f"{server.url}/", OPENAI_API_VERSION="2024-10-21", AZURE_OPENAI_API_KEY="unused"
    )
    env(**{variable: "secret-1"})
    with openai.AzureOpenAI() as theirs:
        list(theirs.chat.completions.create(model=deployment, messages=HI, stream=stream))
    mine, theirs = await same(server, f"azure:{deployment}", stream)
    assert (mine["model"], mine["messages"]) == (theirs["model"], theirs["messages"])


async def test_azures_responses_with_a_dated_version(serve):
    server = serve(RESPONSES.answer("Yes."))
    options = {"base_url": f"{server.url}/openai", "api_version": "2025-03-01-preview", "api_key": "key-1"}
    with openai.AzureOpenAI(**options) as theirs:
        theirs.responses.create(model="prod-7", input="Hi")
    await same(server, provider("azure-responses:prod-7", **options))


@pytest.mark.parametrize(("name", "wire"), [("azure-responses", RESPONSES), ("azure-chat", CHAT)])
async def test_azures_v1_paths_with_a_token(serve, name, wire):
    server, entra = serve(wire.answer("Yes.")), Entra()
    with openai.OpenAI(base_url=f"{server.url}/openai/v1/", api_key=lambda: "entra-token") as theirs:
        if wire is CHAT:
            theirs.chat.completions.create(model="prod-7", messages=HI)
        else:
            theirs.responses.create(model="prod-7", input="Hi")
    await same(server, provider(f"{name}:prod-7", base_url=f"{server.url}/openai/v1/", credentials=entra))
    assert entra.scopes == ("https://cognitiveservices.azure.com/.default",)


@pytest.mark.parametrize("keyed", [True, False])
async def test_foundry(serve, env, stream, keyed):
    server, entra = serve(ANTHROPIC.answer("Yes.")), Entra()
    env(ANTHROPIC_FOUNDRY_BASE_URL=f"{server.url}/anthropic/", ANTHROPIC_FOUNDRY_API_KEY="key-1")
    token = None if keyed else lambda: "entra-token"
    message(anthropic.AnthropicFoundry(azure_ad_token_provider=token), "claude-haiku-5-5", stream)
    ours = provider("foundry:claude-haiku-5-5", credentials=None if keyed else entra)
    mine, theirs = await same(server, ours, stream, defaults={"max_tokens": 16384})
    assert {"stream": False, **mine} == theirs
    assert keyed or entra.scopes == ("https://ai.azure.com/.default",)


def test_foundrys_host(env):
    env(ANTHROPIC_FOUNDRY_RESOURCE="acme-ai", ANTHROPIC_FOUNDRY_API_KEY="key-1")
    assert (
        LlmClient("foundry:m").preview("Hi")[0].url == f"{anthropic.AnthropicFoundry().base_url}v1/messages"
    )
