"""`uniqueItems` follows JSON's equality."""

import json

import pytest

from llmclient import LlmClient, OutputValidationError
from llmclient.testing import FakeProvider

SCHEMA = {"type": "object", "properties": {"rows": {"type": "array", "uniqueItems": True}}}


async def rows_of(rows):
    client = LlmClient(FakeProvider([json.dumps({"rows": rows})]), retries=0)
    return (await client.generate("Hi", output=SCHEMA, output_retries=0)).output["rows"]


@pytest.mark.parametrize(
    "rows", [[1, True, "1"], [[0], [False], {}, []], [{"n": [n]} for n in range(20_000)]]
)
async def test_different_values_pass(rows):
    assert await rows_of(rows) == rows


@pytest.mark.parametrize("rows", [[1, 1.0], [{"a": 1, "b": [2]}, None, {"b": [2], "a": 1}]])
async def test_equal_values_fail(rows):
    with pytest.raises(OutputValidationError, match="non-unique"):
        await rows_of(rows)
