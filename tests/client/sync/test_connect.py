"""Opening a WebSocket, against a plain server that stands for a reverse proxy."""

import asyncio
import re
import socket
import threading

import pytest
from websockets.sync.server import serve

from rl_client.sync.connect import open_tcp, open_websocket
from rl_shared.protocol.link import Link


@pytest.fixture
def requests():
    return []


@pytest.fixture
def port(requests, stack):
    def answer(connection, request):
        requests.append(request)
        return None if request.path in ("/", "/exact", "/folder/") else connection.respond(404, "")

    server = stack.enter_context(serve(list, "127.0.0.1", 0, process_request=answer))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.socket.getsockname()[1]


def connect(url):
    async def open_and_close():
        await (await open_websocket(Link.parse(url))).websocket.close()

    asyncio.run(open_and_close())


@pytest.mark.parametrize("paths", [["/"], ["/exact"], ["/folder/"], ["/folder", "/folder/"]])
def test_a_path_is_tried_as_given_and_then_with_a_slash_and_each_request_names_the_client(
    paths, port, requests
):
    connect(f"ws://127.0.0.1:{port}{paths[0]}")
    assert [each.path for each in requests] == paths
    assert all(re.fullmatch(r"rl-client/\d[\w.]+", each.headers["User-Agent"]) for each in requests)


def test_a_proxy_that_passes_no_websocket_is_named(port):
    with pytest.raises(ConnectionError, match=r"HTTP 404.* must pass WebSockets"):
        connect(f"ws://127.0.0.1:{port}/other")


def test_a_name_is_looked_up_even_when_no_thread_can_start(port, monkeypatch):
    start = threading.Thread.start

    def start_unless_lookup(thread):
        if threading.current_thread() is threading.main_thread():
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_lookup)
    with asyncio.run(open_tcp("localhost", port)) as tcp:
        assert tcp.getpeername()[1] == port


def test_a_name_that_cannot_be_encoded_is_an_unknown_name():
    with pytest.raises(socket.gaierror, match="not a valid host name"):
        asyncio.run(open_tcp("my..server", 1))
