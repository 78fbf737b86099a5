"""A server that asks for new keys in the middle of a reply. Python's `ssl` cannot play that part."""

import contextlib
import selectors
import socket
from concurrent.futures import ThreadPoolExecutor

from OpenSSL import SSL

from llmclient import OpenAIChat
from tests.support.formats import CHAT
from tests.support.threaded import make_client


def renegotiate_and_answer(listener, context):
    with listener.accept()[0] as plain:
        secure = SSL.Connection(context, plain)
        secure.set_accept_state()
        request = b""
        while not request.endswith(b"}"):
            request += secure.recv(65536)
        secure.sendall(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n" + CHAT.delta("Ye"))
        secure.renegotiate()
        secure.do_handshake()
        # The handshake goes on inside reads, which give no data.
        plain.setblocking(False)
        with selectors.DefaultSelector() as selector:
            selector.register(plain, selectors.EVENT_READ)
            while secure.renegotiate_pending():
                assert selector.select(10)
                with contextlib.suppress(SSL.WantReadError):
                    secure.recv(1)
        secure.sendall(CHAT.delta("s.") + b"data: [DONE]\n\n")
        return secure.total_renegotiations()


async def test_the_answer_goes_on_with_the_new_keys(engine, authority, trusted, tmp_path):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.set_max_proto_version(SSL.TLS1_2_VERSION)
    context.use_certificate_chain_file(tmp_path / "server.pem")
    context.use_privatekey_file(tmp_path / "server.pem")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(10)
        serving = pool.submit(renegotiate_and_answer, listener, context)
        provider = OpenAIChat("m", base_url=f"https://127.0.0.1:{listener.getsockname()[1]}")
        async with make_client(provider, engine=engine, retries=0, timeout=5) as client:
            assert "".join([text async for text in client.generate_stream("Hi").iter_text()]) == "Yes."
        assert serving.result(10) == 1
