"""Makes the version that a stream starts from, and converts between torch tensors and a replica's words.

In version 0, randomly initialised tensors are generated from a seed, so clients need not download them. The
other tensors are rounded as for any keyframe.
"""

import math
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_server.stream.history import History
from rl_server.training.encoder.keyframes import Keyframer, rounding_edits
from rl_shared.protocol.messages import Keyframe
from rl_shared.weights import edits
from rl_shared.weights.replica import Replica, TensorSpec

_EXPONENT = 22
"""Fixed-point weights span -512 to 512, in steps of 2.4e-7."""
_LARGEST_FIXED_POINT = 64
"""A tensor that starts with a value this large is stored exactly, as float32."""


class FirstVersion(NamedTuple):
    """What the learner and the encoder start from, in a new or resumed run. The training thread owns it."""

    weights: dict[str, Tensor]
    """The learner's first weights, which do not have the keyframe's rounding."""
    replica: Replica
    keyframe: Keyframe
    keyframer: Keyframer


def first_version(
    weights: dict[str, Tensor], seed: bytes, *, seeded: Callable[[str], bool], lossless: bool
) -> FirstVersion:
    """Makes version 0 of a new run.

    `seeded(name)` says whether a tensor is only a random initialisation. Such a tensor is replaced by noise
    from the seed, with the same standard deviation.
    """
    specs = tuple(_spec(name, tensor, seeded(name), lossless) for name, tensor in weights.items())
    pairs = zip(specs, Replica.seeded(specs, seed).words, strict=True)
    words = tuple(noise if s.spread else as_words(weights[s.name], s) for s, noise in pairs)
    unrounded = Replica(specs, words)
    roundings = [each for each in rounding_edits(unrounded) if not specs[each.tensor].spread and each.shift]
    replica, keyframer = edits.apply(unrounded, roundings), Keyframer(seed)
    data = keyframer.make(replica, roundings, ())
    keyframe = Keyframe(0, replica.checksum, len(data), data)
    return FirstVersion(as_tensors(unrounded), replica, keyframe, keyframer)


def resumed_version(weights: dict[str, Tensor], seed: bytes, history: History) -> FirstVersion:
    """Continues a stored stream from its newest version."""
    keyframer = Keyframer(seed)
    keyframer.resume(history)
    return FirstVersion(weights, history.replica, history.tail()[0], keyframer)


def as_words(tensor: Tensor, spec: TensorSpec) -> np.typing.NDArray[np.int32]:
    """Converts a tensor to flat words [size]: float32 bits if it is exact, and otherwise fixed point."""
    values = tensor.detach().cpu().numpy().flatten()
    return values.view(np.int32) if spec.exact else np.rint(values / spec.unit).astype(np.int32)


def as_tensors(
    replica: Replica, only: Container[str] | None = None, device: torch.device | str = "cpu"
) -> dict[str, Tensor]:
    """Converts a replica's words to float32 tensors by name. `only` limits the result to those names."""
    pairs = zip(replica.specs, replica.words, strict=True)
    wanted = ((spec, words) for spec, words in pairs if only is None or spec.name in only)
    return {spec.name: torch.from_numpy(spec.floats(words)).to(device) for spec, words in wanted}


def _spec(name: str, tensor: Tensor, seeded: bool, lossless: bool) -> TensorSpec:
    values = tensor.detach()
    # An untrained tensor (a normaliser, a frozen layer) is exact: it may hold any value, and seldom changes.
    exact = lossless or not (
        tensor.requires_grad and values.numel() and values.abs().max() < _LARGEST_FIXED_POINT
    )
    # Seeded values are uniform. With this bound, they have the standard deviation of the initial values.
    bound = math.sqrt(3 * float(values.square().mean())) if seeded and tensor.requires_grad else 0.0
    return TensorSpec(name, tuple(tensor.shape), _EXPONENT, round(bound * 2**_EXPONENT / 255), exact)
