"""What a client does when its server is broken, or means harm."""

import dataclasses

import numpy as np
import pytest

from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.packing import compress
from rl_shared.protocol.messages import Refusal
from rl_shared.weights.replica import TensorSpec
from tests.support.pair import Pair


def welcomed(pair, **model):
    welcome = pair.server.next_message()
    pair.server.before_write(welcome, 0, 0)
    pair.client.receive(dataclasses.replace(welcome, model=dataclasses.replace(welcome.model, **model)), 0)
    pair.exchange()


@pytest.mark.parametrize(
    "model",
    [
        {"memory": 1 << 40},
        {"memory": 3},
        {"tensors": (TensorSpec("w", (1 << 20, 1 << 20), 0, 0, False),)},
        {"tensors": (TensorSpec("w", (1 << 63,) * 60_000, 0, 0, False),)},
        {"graph": compress(bytes(17 << 20))},
        {"graph": compress(b"not a graph")},
        {"observation_space": {"kind": "multi_binary", "shape": [1 << 30]}},
    ],
    ids=lambda model: next(iter(model)),
)
def test_a_model_that_is_too_large_or_does_not_run_never_reaches_the_game(model):
    pair = Pair()
    with pytest.raises(ProtocolError):
        welcomed(pair, **model)
    pair.client.disconnect()
    pair.client.use_cached_policy()
    assert pair.client.policy is None
    pair.reconnect()
    pair.exchange()
    assert pair.client.policy.version == 0


@pytest.mark.parametrize("terms", [{"fragment_steps": 0}, {"fragment_s": np.nan}, {"memory_grid": np.inf}])
def test_terms_that_no_client_could_keep_are_refused(terms):
    pair = Pair()
    with pytest.raises(ProtocolError, match="out of range"):
        pair.client.receive(dataclasses.replace(pair.server.next_message(), **terms), 0)


def test_a_refusal_cannot_write_to_the_terminal_or_fill_the_log():
    with pytest.raises(RefusedError) as refused:
        Pair().client.receive(Refusal("token", "\x1b[2Jé\n" * 9999), 0)
    assert str(refused.value) == (" [2Jé " * 9999)[:2000]


def test_a_model_whose_outputs_do_not_fit_its_action_space_never_reaches_the_game():
    pair = Pair()
    with pytest.raises(ProtocolError, match="does not fit its own spaces"):
        welcomed(pair, action_space={"kind": "discrete", "n": 9, "start": 0})
    assert pair.client.policy is None
