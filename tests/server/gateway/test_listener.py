import socket

import pytest

from rl_server.gateway import listener
from rl_server.gateway.listener import AcceptedSocket, Listener


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_the_ipv6_wildcard_takes_ipv4_too_and_counts_each_ipv4_host_apart(stack, monkeypatch):
    monkeypatch.setattr(listener, "MAX_UNAUTHENTICATED", 3)
    port = stack.enter_context(Listener("::", 0))

    def call(source):
        address = source, port.getsockname()[1]
        stack.enter_context(socket.create_connection(address, source_address=(source, 0)))
        return stack.enter_context(port.accept()[0])

    sources = ["127.0.0.1", "127.0.0.2", "127.0.0.2", "127.0.0.3"]
    accepted = [call(each) for each in sources]
    assert [each.peer_host for each in accepted] == sources
    scopes = ({"client": each.getpeername()[:2], "server": each.getsockname()[:2]} for each in accepted)
    assert [port.socket_for(each) is not None for each in scopes] == [True, False, True, True]


def test_the_addresses_of_one_ipv6_network_count_as_one_host(stack):
    port = stack.enter_context(Listener("127.0.0.1", 0))
    hosts = "2001:db8::1", "2001:db8::ffff:2", "2001:db8:0:1::1", "fe80::1%lo"
    peers = [stack.enter_context(AcceptedSocket(port, socket.socket(), (host, 1))) for host in hosts]
    assert tuple(each.peer_host for each in peers) == hosts
    assert [each.peer_network == peers[0].peer_network for each in peers] == [True, True, False, False]
