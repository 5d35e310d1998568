"""Version 0 of a stream: what can come from a seed does, and the rest is rounded as for any keyframe."""

import math
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_server.stream.history import History
from rl_server.training.encoder.keyframes import Keyframer, roundings
from rl_shared.protocol.messages import Keyframe
from rl_shared.weights import edits
from rl_shared.weights.replica import Replica, TensorSpec

_EXPONENT = 22
"""Fixed-point weights span -512 to 512, in steps of 2.4e-7."""
_LARGEST_FIXED_POINT = 64


class FirstVersion(NamedTuple):
    weights: dict[str, Tensor]
    """For the learner: not rounded."""
    replica: Replica
    keyframe: Keyframe
    keyframer: Keyframer


def first_version(
    weights: dict[str, Tensor], seed: bytes, *, seeded: Callable[[str], bool], lossless: bool
) -> FirstVersion:
    """A `seeded` tensor is mere noise, and is replaced by the seed's noise of the same deviation."""
    specs = tuple(_spec(name, tensor, seeded(name), lossless) for name, tensor in weights.items())
    pairs = zip(specs, Replica.seeded(specs, seed).words, strict=True)
    whole = Replica(specs, tuple(drawn if s.spread else words_of(weights[s.name], s) for s, drawn in pairs))
    rounds = [each for each in roundings(whole) if not specs[each.tensor].spread and each.shift]
    replica, keyframer = edits.apply(whole, rounds), Keyframer(seed)
    data = keyframer.make(replica, rounds, ())
    return FirstVersion(as_tensors(whole), replica, Keyframe(0, replica.checksum, len(data), data), keyframer)


def resumed_version(weights: dict[str, Tensor], seed: bytes, history: History) -> FirstVersion:
    """Where a stored stream left off."""
    keyframer = Keyframer(seed)
    keyframer.resume(history)
    return FirstVersion(weights, history.replica, history.tail()[0], keyframer)


def words_of(tensor: Tensor, spec: TensorSpec) -> np.typing.NDArray[np.int32]:
    values = tensor.detach().cpu().numpy().flatten()
    return values.view(np.int32) if spec.exact else np.rint(values / spec.unit).astype(np.int32)


def as_tensors(replica: Replica, only: Container[str] | None = None) -> dict[str, Tensor]:
    pairs = zip(replica.specs, replica.words, strict=True)
    return {s.name: torch.from_numpy(s.floats(words)) for s, words in pairs if only is None or s.name in only}


def _spec(name: str, tensor: Tensor, seeded: bool, lossless: bool) -> TensorSpec:
    values = tensor.detach()
    # What is not trained (a normaliser, a frozen layer) may be of any size and seldom changes.
    exact = lossless or not (
        tensor.requires_grad and values.numel() and values.abs().max() < _LARGEST_FIXED_POINT
    )
    # Seeded values are uniform, and a uniform with this bound has the deviation that the model chose.
    bound = math.sqrt(3 * float(values.square().mean())) if seeded and tensor.requires_grad else 0.0
    return TensorSpec(name, tuple(tensor.shape), _EXPONENT, round(bound * 2**_EXPONENT / 255), exact)
