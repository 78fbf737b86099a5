"""A multi-provider LLM client: a whole answer or a typed error, on any provider."""

import lazy_loader

from llmclient.version import VERSION

__version__ = VERSION

# `__init__.pyi` lists the exports. Each is imported on first use, so a program loads only what it needs.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("RedisState")  # `from llmclient import *` must work without the `redis` extra.


def __dir__() -> list[str]:
    return __all__
