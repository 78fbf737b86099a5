"""Any short text is a tenant's id, and stays text in headers and paths."""

import random
import re
import unicodedata
from urllib.parse import unquote

import pytest

from llmclient import MemoryDirectory, Tenant, TenantDirectory, UnknownTenantError
from tests.support.threaded import make_client
from tests.tenants.test_hermes import hermes, ids, with_session


@pytest.mark.parametrize(
    ("id", "header", "folder"),
    [
        ("Acme_1-x", "Acme_1-x", "Acme_1-x"),
        ("auth0|123", "auth0|123", "auth0%7C123"),
        ("Jo+x@example.com", "Jo+x@example.com", "%4Ao%2Bx%40example%2Ecom"),
        ("../a", "../a", "%2E%2E%2Fa"),
        (" é, 5%", "%20%C3%A9%2C%205%25", "%20%C3%A9%2C%205%25"),
    ],
)
async def test_an_id_in_a_header_a_session_and_a_path(serve, tmp_path, engine, id, header, folder):
    directory = TenantDirectory(tmp_path, operator_keys=True)
    with pytest.raises(UnknownTenantError, match=folder):
        await directory.get(id)
    await MemoryDirectory(tmp_path).add(id, "A note.")
    assert list(tmp_path.iterdir()) == [tmp_path / folder] == [directory.folder(id)]
    (tmp_path / folder / "identity.md").write_text("Be brief.")
    tenant, gateway = await directory.get(id), serve(with_session("s-1"))
    assert (tenant.id, tenant.system) == (id, "Be brief.")
    async with make_client(hermes(gateway), engine=engine) as client:
        first = await client.generate("Hi", tenant=tenant)
        await client.generate("Hi", tenant=Tenant(id), session=first.session)
    assert ids(gateway.requests[1]) == {"merchant-id": header, "session-id": "s-1"}
    assert unquote(header) == id


def test_ids_have_different_folders_where_case_and_normal_forms_are_ignored(tmp_path):
    chance, pieces = random.Random(0), [*"aAéÉßK\u212a.%~/\\ 4", "e\u0301", "ss", "%41", "語" * 40, "a" * 64]
    made = {"".join(chance.choices(pieces, k=chance.randint(1, 3))) + "|" for _ in range(5000)}
    made |= {"a" * length for length in range(1, 257)}
    names = [TenantDirectory(tmp_path).folder(id).name for id in made]
    assert len({unicodedata.normalize("NFKD", name).casefold() for name in names}) == len(made)
    assert all(re.fullmatch(r"[\w%~-]{1,128}", name, re.ASCII) for name in names)
