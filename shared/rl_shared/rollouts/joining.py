"""Joins consecutive fragments of an episode, so that advantages are estimated over more than one upload."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rl_shared.rollouts.fragment import Fragment, joined_masks
from rl_shared.rollouts.observation_codec import EXACT


def join_consecutive(fragments: Sequence[tuple[bytes, Fragment]]) -> list[Fragment]:
    """Joins each fragment to an earlier one that it continues. The input is (client id, fragment) pairs."""
    groups: list[list[Fragment]] = []
    ending_at: dict[tuple[bytes, int, int, int], list[Fragment]] = {}
    for sender, fragment in fragments:
        # Fragments with a memory are joined only within one version. Another version would have computed a
        # different memory, so the one that the client uploaded is kept at that boundary.
        episode = sender, fragment.episode, fragment.version if fragment.memory.size else 0
        group = ending_at.pop((*episode, fragment.start), [])
        if not (group and _may_continue(group[-1], fragment)):
            groups.append(group := [])
        group.append(fragment)
        if not fragment.terminated:
            ending_at[(*episode, fragment.start + fragment.steps)] = group
    return [_joined(group) if group[1:] else group[0] for group in groups]


def _may_continue(earlier: Fragment, later: Fragment) -> bool:
    """Steps that a client has kept from before its restart may have the numbers of a new episode.

    The observation that both fragments hold tells the two apart, unless a lossy codec has changed it.
    """
    is_lossy = min(earlier.quality, later.quality) < EXACT
    return is_lossy or earlier.observations[-1:].tobytes() == later.observations[:1].tobytes()


def _joined(group: Sequence[Fragment]) -> Fragment:
    return dataclasses.replace(
        group[0],
        terminated=group[-1].terminated,
        observations=np.concatenate([*(f.observations[:-1] for f in group), group[-1].observations[-1:]]),
        actions=np.concatenate([f.actions for f in group]),
        rewards=np.concatenate([f.rewards for f in group]),
        log_probs=np.concatenate([f.log_probs for f in group]),
        masks=joined_masks(group),
        quality=min(f.quality for f in group),
    )
