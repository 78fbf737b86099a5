"""Two scripted providers that stand in for models, so that the service runs with no keys."""

import re

from llmclient import LlmClient, MemoryState, ToolCall, UnavailableError
from llmclient.testing import FakeProvider, FakeRequest

NUMBERS = {word: n for n, word in enumerate("one two three four five six seven eight nine ten".split(), 1)}


def demo_client() -> LlmClient:
    chain = [FakeProvider(primary, name="primary"), FakeProvider(backup, name="backup")]

    def forget(attempt: object) -> None:
        for fake in chain:
            fake.requests.clear()  # A fake keeps every request, and a server runs for long.

    # With a breaker, the primary would soon be rested, and not fail on cue.
    return LlmClient(chain, breaker=None, on_attempt=forget, state=MemoryState())


def primary(request: FakeRequest) -> list[object]:
    if "deliver" in request.text.lower():
        return [*typed("Let me think. Parcels usually leave our"), 0.5, UnavailableError]
    return backup(request)


def backup(request: FakeRequest) -> list[object]:
    if request.tool_results:
        denied = "denied" in request.text
        return typed("All right, I have not ordered anything." if denied else request.text)
    asked = request.text.lower()
    if "deliver" in asked:
        return typed("Orders placed before noon go out the same day, and arrive within two working days.")
    words = re.findall(r"\w+", asked)
    sold = re.findall(r"\w+", request.system.partition("which sells:")[2].partition(".")[0])
    named = [product for product in sold if {product, product.removesuffix("s")} & set(words)]
    if named and {"order", "buy"} & set(words):
        numbers = re.findall(r"-?\d{1,9}", asked) or [NUMBERS[word] for word in words if word in NUMBERS]
        order = {"product": named[0], "quantity": int(numbers[0]) if numbers else 1}
        return [*typed("Gladly. Please confirm the order."), ToolCall("", "place_order", order)]
    if named:
        return [*typed("One moment, I will look."), ToolCall("", "check_stock", {"product": named[0]})]
    if {"stock", "order", "buy", "sell", "have"} & set(words):
        return typed(f"We sell {' and '.join(sold)}. Which would you like?")
    return typed("I am a scripted stand-in for a model. Try one of the suggestions below.")


def typed(text: str) -> list[object]:
    """A word at a time, at about a model's pace."""
    return [step for word in re.findall(r"\S+\s*", text) for step in (0.03, word)]
