"""The test vectors in docs/protocol.md hold for the real code, and for the client written from that page."""

import json
import re
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zstandard

from rl_client.acting.distributions import Distribution, Noise
from rl_shared.protocol import wire
from rl_shared.protocol.messages import Grant
from rl_shared.rollouts import fragment
from rl_shared.spaces.description import build
from rl_shared.spaces.layout import Spaces
from rl_shared.weights import delta, edits
from rl_shared.weights.replica import Replica, TensorSpec
from tests.system.test_protocol_document import BULK, DENSE, LOW_RANK, ROUND, PaperClient

PAGE = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text().partition("## Test vectors")[2]
WEIGHTS, ACTION, UPLOAD, MESSAGE = map(json.loads, re.findall(r"(?s)```json\n(.*?)```", PAGE))
SPACES = Spaces(build(ACTION["observation_space"]), build(ACTION["action_space"]))


def test_weights():
    specs = tuple(TensorSpec(**each | {"shape": tuple(each["shape"])}) for each in WEIGHTS["tensors"])
    replica = Replica.seeded(specs, bytes.fromhex(WEIGHTS["seed"]))
    assert [each.ravel().tolist() for each in replica.floats().values()] == WEIGHTS["values"]
    for step in (WEIGHTS["seeded"], *WEIGHTS["deltas"]):
        if "data" in step:
            replica = edits.apply(replica, delta.decode(bytes.fromhex(step["data"]), specs))
        assert [each.tolist() for each in replica.words] == step["words"]
        assert replica.checksum.hex() == step["checksum"]


def test_weights_by_the_page_alone():
    client = PaperClient.__new__(PaperClient)
    client.model, client.kinds = WEIGHTS | {"seed": bytes.fromhex(WEIGHTS["seed"])}, set()
    client.words = client.seeded()
    assert client.words == WEIGHTS["seeded"]["words"]
    for step in WEIGHTS["deltas"]:
        client.edit(bytes.fromhex(step["data"]))
        assert list(map(client.raw, client.words)) == list(map(client.raw, step["words"]))
    assert client.kinds == {LOW_RANK, DENSE, BULK, ROUND}


def test_an_action():
    distribution, mask = Distribution(SPACES), np.array(ACTION["mask"], bool)
    noise = Noise(100 * np.eye(len(mask))[ACTION["index"]], np.float32([ACTION["e"]]))
    sample, log_probability = distribution.sample(np.float32(ACTION["distribution"]), mask, noise)
    choice, (number,) = distribution.to_action(sample)
    expected = (
        ACTION["index"],
        ACTION["x"],
        ACTION["log_probability"],
        ACTION["action"][0],
        *ACTION["action"][1],
    )
    assert (*sample, log_probability, choice, number) == pytest.approx(expected, abs=1e-5)


def test_an_upload():
    raw = bytes.fromhex("".join(UPLOAD["arrays"]))
    (read,) = fragment.decode(zstandard.compress(raw), SPACES, 0)
    assert fragment.invalid_reason(read, SPACES) is None
    found = {name: getattr(read, name) for name in ("episode", "start", "version", "terminated")} | {
        "observations": SPACES.observations.flatten(read.observations).tolist(),
        "samples": read.actions.tolist(),
        "rewards": read.rewards.tolist(),
        "log_probabilities": read.log_probs.tolist(),
        "masks": read.masks.tolist(),
    }
    assert found | {"arrays": UPLOAD["arrays"]} == UPLOAD
    assert zstandard.decompress(fragment.encode([read], SPACES)) == raw


def test_a_message():
    data, fields = bytes.fromhex(MESSAGE["bytes"]), MESSAGE["message"]
    assert msgpack.unpackb(data) == fields
    assert wire.decode(data) == Grant(**{key: value for key, value in fields.items() if key != "type"})
