"""Importing what an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmclient.errors import ConfigurationError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of an optional package, so that its absence says what to install."""
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(
            f"{feature} needs the `{extra}` extra (llmclient[{extra}]). "
            f'In the llmclient checkout, run: pip install ".[{extra}]"'
        ) from error
