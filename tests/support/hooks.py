"""Small hooks, and what tests of hooks and of the cache share."""

from llmclient.testing import FakeProvider
from tests.support.formats import FORMATS

ANTHROPIC, CHAT = FORMATS[:2]


class Hook:
    def __init__(self, **methods):
        vars(self).update(methods)


class Refused(Exception):
    pass


def refuse(*arguments):
    raise Refused


def hide(text):
    return text.replace("secret", "***")


def hide_answer(call, response):
    return response.replace(content=hide(response.content))


async def read(stream, into):
    async for event in stream:
        into.append(event)


def fake_of(*entries):
    return FakeProvider(list(entries))
