"""A scoring request gets one answer, however its bytes arrive."""

import http.client
import json
import signal
import socket
import time
from contextlib import contextmanager

import pytest

from harness.server import Server
from tests.helpers import http_bytes

KEEP = {"Connection": "keep-alive", "Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def server(original_store):
    with Server(original_store, api_key="key", max_body_mb=0.01) as running:
        yield running


class Client:
    def __init__(self, connection):
        self.connection = connection
        self.stream = connection.makefile("rb")

    def send(self, *pieces):
        for piece in pieces:
            self.connection.sendall(piece)
            time.sleep(0.03)  # So that each is a read of its own

    def reply(self):
        status = int(self.stream.readline().split()[1])
        headers = http.client.parse_headers(self.stream)
        body = json.loads(self.stream.read(int(headers["content-length"])))
        body.pop("request_id", None)
        return status, sorted(headers), body


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Client(connection)


def body_of(records):
    return json.dumps({"records": records}).encode()


def test_a_whole_request_is_answered_as_a_split_one_is(server, records):
    body = body_of(records[:2])
    requests = {
        200: http_bytes(body, KEEP, "/predict?top_k=1"),
        400: http_bytes(b"{ is no JSON", KEEP),
        401: http_bytes(body, KEEP | {"Authorization": "Bearer other"}),
        413: http_bytes(body.ljust(20_000), KEEP),
        422: http_bytes(body, KEEP, "/predict?top_k=0"),
    }
    with connected(server) as client:
        for status, request in requests.items():
            client.send(request)
            whole = client.reply()
            assert whole[0] == status
            for cut in (20, request.index(b"\r\n\r\n") + 4, -5):
                client.send(request[:cut], request[cut:])
                assert client.reply() == whole


def test_chunks_and_pipelined_requests_keep_their_order(server, records):
    body = body_of(records[:3])
    head = b"POST /predict HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\n"
    head += b"Transfer-Encoding: chunked\r\n"
    chunks = [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (body[:9], body[9:], b"")]
    plain = [http_bytes(body_of(records[:size]), KEEP) for size in (1, 2, 4)]
    with connected(server) as client:
        client.send(b"".join([head, b"\r\n", *chunks]), b"".join(plain[:2]) + plain[2][:-5])
        client.send(plain[2][-5:])
        assert [len(client.reply()[2]["probabilities"]) for _ in range(4)] == [3, 1, 2, 4]


def test_a_request_is_answered_although_garbage_follows_it(server, records):
    with connected(server) as client:
        client.send(http_bytes(body_of(records[:3]), KEEP) + b"\0 garbage\r\n\r\n")
        assert len(client.reply()[2]["probabilities"]) == 3
        assert not client.stream.read()


def test_sigterm_answers_a_whole_request_and_then_closes(store, records):
    with Server(store.root) as server, connected(server) as client:
        server.client.get("/healthz")
        server.process.send_signal(signal.SIGSTOP)
        client.send(http_bytes(body_of(records), KEEP))
        server.process.terminate()
        server.process.send_signal(signal.SIGCONT)
        assert client.reply()[0] == 200
        assert client.stream.read() == b""
        assert server.process.wait(30) == 0
