"""HTTP/1.1 as bytes. The parsing is llhttp's."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import httptools

from llmclient.core.errors import ConfigurationError

_MOST_FRAMING = 1024 * 1024  # Bytes in a row that are not body: headers, trailers and chunk extensions.
_INFLATED = 256 * 1024  # The most that is unpacked at a time.
_PACKINGS = ("gzip", "x-gzip", "deflate")
_ANY_HEADER = 32 + zlib.MAX_WBITS  # gzip's or zlib's.


class BrokenHttp(Exception):
    """Its text is ours, and never quotes the reply."""


class Dropped(BrokenHttp):
    """The other end closed the connection too soon."""

    def __str__(self) -> str:
        return "the server closed it"


def request_head(method: str, target: str, headers: dict[str, str]) -> bytes:
    if "\r" in (text := "".join([*headers, *headers.values()])) or "\n" in text:
        raise ConfigurationError("a header holds a line break")
    lines = "\r\n".join(map(": ".join, headers.items()))
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n\r\n".encode()


class Fields(Mapping[str, str]):
    """A reply's headers, by lower-case names. Few of them are ever read, so each is decoded only then."""

    __slots__ = ("_names", "_values")

    def __init__(self, names: dict[str, int], values: list[bytes]) -> None:
        self._names = names  # Where each one's value is.
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        if name in self._names:
            return self._values[self._names[name]].decode("utf-8", "replace").strip()
        return default

    def __getitem__(self, name: str) -> str:
        value: str | None = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Replies:
    """Reads one connection's replies: one for each call of `expect`."""

    def __init__(self) -> None:
        self.status = 0  # Until the headers have come.
        self.headers = Fields({}, [])
        self.chunks: list[bytes] = []  # The body as it was sent. Its reader empties this.
        self.done = True
        self.keep_alive = True
        self._framing = 0
        self._fields: dict[bytes, bytes] = {}
        self._spellings: list[bytes] = []
        self._names: dict[str, int] = {}
        # The parser's callbacks. These two run no Python code.
        self.on_header, self.on_body = self._fields.setdefault, self.chunks.append
        self._parser = httptools.HttpResponseParser(self)
        # As aiohttp and browsers are with servers.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def expect(self) -> None:
        self.status, self.done, self._framing = 0, False, 0

    def feed(self, data: bytes) -> None:
        """Read the next bytes, or the end of the connection if there are none."""
        if not data:
            return self._end()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            cause = error.__context__ if isinstance(error, httptools.HttpParserCallbackError) else None
            if not isinstance(cause, Exception | None):  # Such as a signal handler's SystemExit.
                raise cause from None
            raise BrokenHttp("the reply is not valid HTTP") from None
        if self.chunks:
            self._framing = 0
            return
        self._framing += len(data)
        if self._framing > _MOST_FRAMING:
            raise BrokenHttp("the reply has over 1 MB of headers")

    def on_message_begin(self) -> None:
        if self.done:  # It would be taken for the next request's reply.
            raise BrokenHttp
        self._fields.clear()

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200 and status != 101:  # No reply follows a 101.
            return
        if (spellings := [*self._fields]) != self._spellings:  # They seldom change on one connection.
            self._spellings = spellings
            self._names = {}
            for place, name in enumerate(spellings):
                self._names.setdefault(name.decode("latin-1").lower(), place)
        self.headers = Fields(self._names, [*self._fields.values()])
        self.status, self.keep_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.done = self.status != 0

    def _end(self) -> None:
        chunked = self.headers.get("transfer-encoding", "identity").lower() != "identity"
        if not self.done and (not self.status or chunked or "content-length" in self.headers):
            raise Dropped
        self.done, self.keep_alive = True, False


def is_packed(headers: Fields) -> bool:
    return (encoding := headers.get("content-encoding")) is not None and encoding.lower() in _PACKINGS


class Inflater:
    """Unpacks a body a little at a time, so that a small one cannot fill the memory."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(_ANY_HEADER)
        self._left = b""

    def feed(self, data: bytes) -> bytes:
        """The next bytes. Feed it nothing until it gives nothing."""
        self._left += data
        try:
            while True:
                inflated = self._zlib.decompress(self._left, _INFLATED)
                self._left = self._zlib.unconsumed_tail
                if self._zlib.eof:  # A body may be several gzip files in a row.
                    self._left, self._zlib = self._zlib.unused_data, zlib.decompressobj(_ANY_HEADER)
                if inflated or not self._left:
                    return inflated
        except zlib.error:
            raise BrokenHttp("the reply's compression is damaged") from None
