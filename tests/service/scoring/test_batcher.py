from harness.server import Server
from tests.helpers import request_bytes, send_at_once


def test_a_full_queue_sheds_with_503(store, records):
    with Server(store.root, max_queue=100) as server:
        replies = send_at_once(server, [request_bytes(records[:20])] * 50)
        assert {reply[9:12] for reply in replies} == {b"200", b"503"}
        assert all(b"retry-after: 1" in reply for reply in replies if reply[9:12] == b"503")
        assert server.scores(records)
