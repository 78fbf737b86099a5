"""However a connection's bytes are divided, they are the same replies."""

import gzip
import itertools

from hypothesis import given
from hypothesis import strategies as st

from llmclient.wire.http import Inflater, Replies

bodies = st.lists(st.binary(min_size=1, max_size=40), max_size=5)
sizes = st.lists(st.integers(1, 60), min_size=1, max_size=5)


def cut(data, steps):
    ends = itertools.takewhile(lambda end: end < len(data), itertools.accumulate(itertools.cycle(steps)))
    return [data[start:end] for start, end in itertools.pairwise([0, *ends, len(data)])]


def written(number, pieces, chunked):
    head = b"HTTP/1.1 103 Hints\r\nlink: a\r\n\r\nHTTP/1.1 200 OK\r\nX-Number-%d: %d\r\n" % (
        number % 2,
        number,
    )
    if not chunked:
        return head + b"content-length: %d\r\n\r\n" % sum(map(len, pieces)) + b"".join(pieces)
    body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
    return head + b"transfer-encoding: chunked\r\n\r\n" + body + b"0\r\nx-trailer: 1\r\n\r\n"


@given(st.lists(st.tuples(bodies, st.booleans()), min_size=1, max_size=4), sizes)
def test_each_reply_has_its_own_headers_and_its_whole_body(script, steps):
    replies, headers = Replies(), []
    for number, (pieces, chunked) in enumerate(script):
        replies.expect()
        for data in cut(written(number, pieces, chunked), steps):
            assert not replies.done
            replies.feed(data)
        assert (replies.status, replies.done, b"".join(replies.chunks)) == (200, True, b"".join(pieces))
        replies.chunks.clear()
        headers.append(replies.headers)
    for number, fields in enumerate(headers):
        assert (len(fields), fields[f"x-number-{number % 2}"]) == (2, str(number))


@given(st.lists(st.tuples(st.binary(max_size=9), st.sampled_from([1, 99_999])), max_size=3), sizes)
def test_gzip_files_in_a_row_are_unpacked_whole_and_a_little_at_a_time(script, steps):
    files, inflater, read = [piece * times for piece, times in script], Inflater(), []
    for data in cut(b"".join(map(gzip.compress, files)), [step**2 for step in steps]):
        read += [inflater.feed(data), *iter(lambda: inflater.feed(b""), b"")]
    assert b"".join(read) == b"".join(files)
    assert max(map(len, read)) <= 256 * 1024
