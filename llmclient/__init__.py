"""A multi-provider LLM client: a whole answer or a typed error, on any provider."""

import lazy_loader

from llmclient.version import VERSION

__version__ = VERSION

# `__init__.pyi` lists the exports. Each is imported on first use, so a program loads only what it needs.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
# `from llmclient import *` must work with no extras.
__all__.remove("RedisState")
__all__.remove("gateway_app")


def __dir__() -> list[str]:
    return __all__
