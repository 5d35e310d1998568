import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_shared.errors import InputError
from rl_shared.protocol.link import Link


@pytest.mark.parametrize(
    ("text", "url", "token"),
    [
        ("ws://abc@host:1", "ws://host:1", "abc"),
        (' "ws://abc@host:1/"\r\n', "ws://host:1", "abc"),
        ("host", "ws://host:8765", None),
        ("localhost:9", "ws://localhost:9", None),
        ("HTTP://Host:9", "ws://host:9", None),
        ("wss://a%40b@example.org/rl/", "wss://example.org:443/rl/", "a@b"),
        ("ws://t@[::1]:9", "ws://[::1]:9", "t"),
    ],
)
def test_links_are_read_as_people_paste_them(text, url, token):
    assert Link.parse(text) == Link(url, token)


@pytest.mark.parametrize(
    "text", ["", "ftp://hush@host", "ws://hush@host:port", "ws://hush@", "my server", None]
)
def test_a_bad_link_is_refused_without_repeating_its_token(text):
    with pytest.raises(InputError, match="must look like") as error:
        Link.parse(text)
    assert "hush" not in str(error.value)


def test_a_pin_is_case_insensitive_and_is_refused_if_truncated_or_without_tls():
    pin = "0123456789abcdef" * 2
    for token in ("abc", None):
        link = Link("wss://host:1", token, pin)
        assert Link.parse(link.with_secret().replace(pin, pin.upper())) == link
    with pytest.raises(InputError, match="copy the whole link"):
        Link.parse(f"wss://abc:{pin[:-1]}@host:1")
    with pytest.raises(InputError, match="with wss"):
        Link.parse(f"ws://abc:{pin}@host:1")


@given(st.text(min_size=1))
def test_any_token_survives_a_round_trip_through_a_link(token):
    link = Link.to("::1", 80, token)
    assert Link.parse(link.with_secret()) == link
