"""Version 0 of a stream: what can come from a seed does, and the rest is sent as it is."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rl_shared import delta
from rl_shared.replica import Replica, TensorSpec

_EXPONENT = 22
"""Fixed-point weights span -512 to 512, in steps of 2.4e-7."""
_LARGEST_FIXED_POINT = 64


def origin(
    weights: dict[str, Tensor], seed: bytes, *, seeded: Callable[[str], bool], lossless: bool
) -> tuple[Replica, bytes]:
    """The replica, and the edits that make it from the seed's values.

    A `seeded` tensor is mere noise, and is replaced by the seed's noise of the same deviation.
    """
    specs = tuple(_spec(name, tensor, seeded(name), lossless) for name, tensor in weights.items())
    from_seed = Replica.seeded(specs, seed)
    words = (
        drawn if spec.spread else words_of(weights[spec.name], spec)
        for spec, drawn in zip(specs, from_seed.words, strict=True)
    )
    replica = Replica(specs, tuple(words))
    edits = delta.between(from_seed, replica)
    return replica, delta.encode(edits) if edits else b""


def words_of(tensor: Tensor, spec: TensorSpec) -> np.typing.NDArray[np.int32]:
    values = tensor.detach().cpu().numpy().flatten()
    return values.view(np.int32) if spec.exact else np.rint(values / spec.unit).astype(np.int32)


def as_tensors(replica: Replica) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in replica.floats().items()}


def _spec(name: str, tensor: Tensor, seeded: bool, lossless: bool) -> TensorSpec:
    values = tensor.detach()
    # What is not trained (a normaliser, a frozen layer) may be of any size and seldom changes.
    exact = lossless or not (
        tensor.requires_grad and values.numel() and values.abs().max() < _LARGEST_FIXED_POINT
    )
    # Seeded values are uniform, and a uniform with this bound has the deviation that the model chose.
    bound = math.sqrt(3 * float(values.square().mean())) if seeded and tensor.requires_grad else 0.0
    return TensorSpec(name, tuple(tensor.shape), _EXPONENT, round(bound * 2**_EXPONENT / 255), exact)
