"""Undoes the client's cuts, so that a slow game's one-step fragments still give long returns."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rl_shared.rollouts.fragment import Fragment, joined_masks


def join_consecutive(fragments: Sequence[tuple[bytes, Fragment]]) -> list[Fragment]:
    """Takes each fragment with its sender."""
    chains: list[list[Fragment]] = []
    ending_at: dict[tuple[bytes, int, int, int], list[Fragment]] = {}
    for sender, fragment in fragments:
        # A memory that one version wrote is not what the next would have, so there the client's own is kept.
        episode = sender, fragment.episode, fragment.version if fragment.memory.size else 0
        chain = ending_at.pop((*episode, fragment.start), [])
        if not chain:
            chains.append(chain)
        chain.append(fragment)
        if not fragment.terminated:
            ending_at[(*episode, fragment.start + fragment.steps)] = chain
    return [_joined(chain) if chain[1:] else chain[0] for chain in chains]


def _joined(chain: Sequence[Fragment]) -> Fragment:
    return dataclasses.replace(
        chain[0],
        terminated=chain[-1].terminated,
        observations=np.concatenate([*(f.observations[:-1] for f in chain), chain[-1].observations[-1:]]),
        actions=np.concatenate([f.actions for f in chain]),
        rewards=np.concatenate([f.rewards for f in chain]),
        log_probs=np.concatenate([f.log_probs for f in chain]),
        masks=joined_masks(chain),
    )
