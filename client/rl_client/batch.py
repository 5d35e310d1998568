"""`act_batch`, which does for many episodes what `Episode.act` does for each, with one run of the model."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np

from rl_client.acting import batches, inputs
from rl_client.acting.context import EpisodeContext
from rl_client.acting.distributions import Noise
from rl_client.acting.policy import Policy
from rl_client.episode import Episode
from rl_client.errors import ClosedError
from rl_shared.errors import InputError
from rl_shared.packing import Array


def act_batch(
    context: EpisodeContext, given: Iterable[Episode], observations: object, masks: object
) -> list[Any]:
    """Everything is checked before any episode changes, or any random number is drawn."""
    episodes = _checked_episodes(context, given)
    return act(context, episodes, batches.check(context, observations, masks, len(episodes)))


def act(context: EpisodeContext, episodes: list[Episode], checked: batches.CheckedBatch) -> list[Any]:
    """Does the rest of `act_batch`, for open episodes of this context that are all different."""
    records, legal = checked
    if not episodes:
        return []
    if len(episodes) == 1:  # A batch's fixed costs are several times those of a single step.
        (only,) = episodes
        only._take_newest_policy()
        return [
            only._act(only._recorder.record(records[0], only._stacked), None if legal is None else legal[0])
        ]
    newest = episodes[0]._get_policy()
    for episode in [x for x in episodes if x._policy is not newest and (x._training or x._policy is None)]:
        episode._use_policy(newest)
    noise = context.distribution.draw_noise(context.rng, np.array([x._rng is not None for x in episodes]))
    policies = [each._policy for each in episodes]
    if policies.count(policies[0]) == len(policies):
        return _act(episodes, records, legal, noise)

    # Evaluations keep the versions that they began with.
    rows_by_policy: dict[Policy | None, list[int]] = {}
    for row, policy in enumerate(policies):
        rows_by_policy.setdefault(policy, []).append(row)
    actions: dict[int, Any] = {}
    for rows in rows_by_policy.values():
        chosen = _act(
            [episodes[row] for row in rows],
            [records[row] for row in rows],
            None if legal is None else legal[rows],
            Noise(noise.gumbel[rows], noise.normal[rows]),
        )
        actions.update(zip(rows, chosen, strict=True))
    return [actions[row] for row in range(len(episodes))]


def _checked_episodes(context: EpisodeContext, given: Iterable[Episode]) -> list[Episode]:
    if not isinstance(given, Iterable):
        raise InputError(f"episodes is a {type(given).__name__}, but must be a list of episodes")
    episodes = list(given)
    for index, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise InputError(f"episodes[{index}] has the type {type(episode).__name__}, not Episode")
        if episode._context is not context:
            raise InputError(f"episodes[{index}] belongs to another client or exported policy")
        if episode._closed_reason:
            raise ClosedError(f"episodes[{index}]: {episode._closed_reason}")
    if len(set(episodes)) < len(episodes):
        first_places = {episode: index for index, episode in reversed(list(enumerate(episodes)))}
        index = next(index for index, episode in enumerate(episodes) if first_places[episode] != index)
        raise InputError(f"episodes[{index}] is episodes[{first_places[episodes[index]]}] again")
    return episodes


def _act(episodes: list[Episode], records: list[bytes], legal: Array | None, noise: Noise) -> list[Any]:
    """Takes a step in episodes that all have the same policy."""
    first = episodes[0]
    context, recorder = first._context, first._recorder
    if recorder.changes_records:
        records = list(map(recorder.record, records, [each._stacked for each in episodes]))
    memories = [each._memory for each in episodes]
    outputs = _run_model(episodes, records, memories)
    samples, log_probs = context.distribution.sample(outputs, legal, noise)
    decisions = zip(
        repeat(first._source),
        records,
        memories,
        repeat(None) if legal is None else batches.row_bytes(legal),
        batches.row_bytes(samples),
        log_probs.tolist(),
        strict=False,
    )
    steps = list(filter(None, map(Episode._advance, episodes, decisions)))
    if first._outbox is not None:
        first._outbox.put_all(steps)
    actions = context.distribution.to_actions(samples)
    if recorder.stacker is not None:
        for episode, record, action in zip(episodes, records, actions, strict=True):
            episode._stacked = record, inputs.as_record(context.inputs.action(action))
    return actions


def _run_model(episodes: list[Episode], records: list[bytes], memories: list[bytes]) -> Array:
    """Returns the model's outputs [n, outputs], and gives each episode its next memory."""
    first, count = episodes[0], len(episodes)
    if (policy := first._policy) is None:
        for episode in episodes:
            episode._acted_at_random = True
        return np.tile(first._context.distribution.default_outputs, (count, 1))
    layout = first._recorder.layout
    outputs, next_memories = policy.run_many(
        layout.flatten(np.frombuffer(b"".join(records), layout.dtype)),
        np.frombuffer(b"".join(memories), np.float32).reshape(count, policy.memory_size),
    )
    if policy.memory_size:
        for episode, memory in zip(episodes, batches.row_bytes(next_memories), strict=True):
            episode._memory = memory
    return outputs
