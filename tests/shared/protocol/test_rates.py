import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_shared.errors import InputError
from rl_shared.protocol.rates import Pacer, parse_rate
from tests.support.proxy import busiest


@pytest.mark.parametrize(
    ("text", "bps"),
    [
        ("256kbit", 256_000),
        ("2 Mbit/s", 2_000_000),
        ("1.5Mbps", 1_500_000),
        ("32kB/s", 256_000),
        (" 32 KB / s\n", 256_000),
        ("64 kb/s", 64_000),
        ("64\u00a0Kbps", 64_000),
        ("1MBit", 1_000_000),
        ("1MBps", 8_000_000),
        ("2KiB/s", 16_384),
        (".5 mbits/sec", 500_000),
        ("9600 bps", 9600),
        ("1000 bytes/s", 8000),
    ],
)
def test_rates_are_read_as_people_write_them(text, bps):
    assert parse_rate(text) == bps


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("256", "needs a unit"),
        (256, "needs a unit"),
        ("256k", "needs a unit"),
        ("1,500 kbit", "use a point"),
        ("5 kbit/min", "unknown unit"),
        ("fast", "not a rate"),
        ("-5kbit", "not a rate"),
        ("0kbit", "leave it out for no cap"),
    ],
)
def test_an_unclear_rate_is_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_rate(text)


def send(pacer, plan):
    now, log = 0.0, []
    for pause_s, size in plan:
        now += pause_s
        now += pacer.reserve(size, now)
        log.append((now, size + 8 + 52))
    return log


@given(st.integers(2000, 500_000), st.lists(st.tuples(st.sampled_from([0, 0, 0.1, 60]), st.floats(0, 1))))
def test_no_ten_second_window_exceeds_the_cap_even_after_a_pause(bps, plan):
    pacer = Pacer(bps)
    frames = [(pause_s, int(share * pacer.frame_bytes())) for pause_s, share in plan]
    assert busiest(send(pacer, frames + [(0, pacer.frame_bytes())] * 100)) <= 1.1 * bps


@pytest.mark.parametrize("bps", [16_000, 64_000, 2_000_000])
def test_a_busy_sender_gets_its_cap(bps):
    pacer = Pacer(bps)
    assert busiest(send(pacer, [(0, pacer.frame_bytes())] * 500)) >= 0.95 * bps


def test_without_a_cap_nothing_waits():
    assert Pacer(None).reserve(10**9, now=5.0) == 0
