"""A fork keeps what its origin has learned, through every kind of change to the spaces."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from rl_server.storage import snapshots
from rl_server.storage.checkpoints import Checkpoint
from rl_server.storage.counters import Counters
from rl_server.storage.recovery import recorded_settings
from rl_server.training import restore
from rl_server.training.algo.learner import Learner
from rl_server.training.model.actor_critic import Steps
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.real_time import RealTime
from tests.support import models
from tests.support.learners import CPU, flat, settings

VECTOR, PIXELS, THREE = Box(-1, 1, (3,)), Box(0, 255, (24, 24, 3), np.uint8), Discrete(3)


def grid(channels, height=5):
    return Box(0, 1, (height, 6, channels), np.int8)


def new_learner(spaces, assignments, factory=None, source=None):
    chosen = restore.with_stored_inputs(settings(*assignments), spaces, source)
    return Learner(restore.model_spaces(spaces, chosen, source, is_custom=False), chosen, factory, CPU, 0)


def forked(old_spaces, new_spaces, *assignments, own=(), factory=None):
    """Every weight and statistic of the origin is random, so none can match by chance."""
    old = new_learner(old_spaces, assignments, factory)
    with torch.no_grad():
        for each in [*old.module.parameters(), *old.module.actor.weights().values()]:
            each.add_(0.3 * torch.randn_like(each) / max(each[0].numel() if each.dim() > 1 else 1, 1) ** 0.5)
    state = {f"learner.{name}": each.numpy() for name, each in old.snapshot().items()}
    weights = {name: each.detach().numpy() for name, each in old.module.actor.weights().items()}
    header = SimpleNamespace(
        observation_space=old_spaces.descriptions[0],
        action_space=old_spaces.descriptions[1],
        real_time=old_spaces.real_time,
        image_size=old.spaces.image_size,
        settings=recorded_settings(old.settings),
        tally=Counters(),
    )
    snapshot = Checkpoint(Path("fork.zip"), header, snapshots.arrays_of(state, weights))
    new = new_learner(new_spaces, [*assignments, *own], factory, snapshot)
    return old, new, restore.load_fork(new, snapshot)


@torch.no_grad()
def outputs(learner, observation):
    """Those of the actor, the critic and the action critic."""
    module, seen = learner.module, flat(learner.spaces, observation)
    steps = Steps(seen, memory=torch.full((1, module.actor.memory_size), 0.7))
    inputs, output = module.actor.preprocessor(seen), module.actor(steps)
    return output.outputs[0], module.state_values(inputs, output), module.coefficients(inputs, output)[0]


def sample(learner):
    learner.spaces.observation.seed(0)
    return learner.spaces.observation.sample()


def only(*keys):
    return lambda seen: {key: seen[key] for key in keys}


ADDED_INPUTS = {
    "a longer vector": (VECTOR, Box(-1, 1, (5,)), lambda x: x[:3]),
    "a wider table": (Box(-1, 1, (2, 3)), Box(-1, 1, (3, 4)), lambda x: x[:2, :3]),
    "a key in front": (
        Dict(m=VECTOR, z=THREE),
        Dict(a=MultiBinary(2), b=Discrete(4), m=VECTOR, z=THREE),
        only("m", "z"),
    ),
    "a Dict around it": (VECTOR, Dict(ammo=Box(0, 9, (1,)), state=VECTOR), lambda x: x["state"]),
    "numbers beside choices": (Dict(z=THREE), Dict(a=VECTOR, z=THREE), only("z")),
    "more elements": (MultiDiscrete([3, 4]), MultiDiscrete([3, 4, 5]), lambda x: x[:2]),
    "an image": (Dict(m=VECTOR, z=THREE), Dict(a=PIXELS, m=VECTOR, z=THREE), only("m", "z")),
    "fields beside an image": (Dict(m=PIXELS), Dict(a=VECTOR, b=THREE, m=PIXELS), only("m")),
    "a second image": (Dict(m=PIXELS, z=VECTOR), Dict(a=PIXELS, m=PIXELS, z=VECTOR), only("m", "z")),
    "a plane of a board": (grid(2), grid(3), lambda x: x[..., :2]),
    "a slot of a vocabulary": (MultiDiscrete([2000] * 2), MultiDiscrete([2000] * 3), lambda x: x[:2]),
    "a vocabulary": (Dict(z=Discrete(3000)), Dict(a=Discrete(2000), z=Discrete(3000)), only("z")),
}


@pytest.mark.parametrize("case", ADDED_INPUTS)
def test_added_inputs_have_no_effect(case):
    before, after, narrowed = ADDED_INPUTS[case]
    old, new, summary = forked(Spaces(before, THREE), Spaces(after, THREE))
    seen = sample(new)
    torch.testing.assert_close(outputs(new, seen), outputs(old, narrowed(seen)), atol=1e-4, rtol=1e-4)
    assert "dropped" not in summary


@pytest.mark.parametrize("memory", ["lstm", "attention"])
def test_a_memory_is_kept_and_the_algorithm_may_change(memory):
    before, after, narrowed = ADDED_INPUTS["fields beside an image"]
    small = f"model.memory={memory}", "model.memory_size=4", "model.memory_steps=3"
    old, new, _ = forked(Spaces(before, THREE), Spaces(after, THREE), *small, own=["algo=appo"])
    seen = sample(new)
    torch.testing.assert_close(outputs(new, seen), outputs(old, narrowed(seen)), atol=1e-4, rtol=1e-4)


def test_a_stack_of_frames_goes_on_from_the_newest():
    spaces = Spaces(Dict(a=VECTOR, b=THREE, c=PIXELS), THREE)
    old, new, summary = forked(spaces, spaces.with_real_time(RealTime(3, 2)))
    seen = sample(new)
    newest = {key: seen[key][-1] for key in "abc"}
    torch.testing.assert_close(outputs(new, seen), outputs(old, newest), atol=1e-4, rtol=1e-4)
    assert "new: observation['previous_actions']" in summary


@pytest.mark.parametrize(
    ("before", "after"), [(Discrete(3), Discrete(6, start=-2)), (Discrete(2000), Discrete(40_000))]
)
def test_choices_keep_their_meaning_among_more(before, after):
    old, new, _ = forked(Spaces(before, THREE), Spaces(after, THREE))
    for value in range(3):
        torch.testing.assert_close(outputs(new, value), outputs(old, value), atol=1e-4, rtol=1e-4)


def test_actions_are_matched_by_key_and_place():
    before = Dict(move=THREE, turn=Box(-1, 1, (1,)), gone=Discrete(2))
    after = Dict(fire=Discrete(2), move=Discrete(4), turn=Box(-1, 1, (2,)))
    old, new, summary = forked(Spaces(VECTOR, before), Spaces(VECTOR, after))
    (logits, _, values), (old_logits, _, old_values) = (outputs(each, np.ones(3)) for each in (new, old))
    torch.testing.assert_close(logits[[2, 3, 4, 6, 8]], old_logits[[2, 3, 4, 5, 6]])
    torch.testing.assert_close(values[[0, 3, 4, 5, 7, 9, 11]], old_values[[0, 3, 4, 5, 6, 7, 8]])
    assert logits[[0, 1, 5, 7, 9]].abs().max() < 0.05
    assert summary == (
        "kept: observation; kept in part: action['move'], action['turn']; new: action['fire']; "
        "dropped: action['gone']"
    )


def test_a_field_of_the_critic_may_be_shown_to_the_actor():
    spaces = Spaces(Dict(cards=VECTOR, hand=VECTOR), THREE)
    old, new, summary = forked(spaces, spaces, "model.critic_only=cards", own=["model.critic_only="])
    torch.testing.assert_close(outputs(new, sample(new)), outputs(old, sample(new)), atol=1e-4, rtol=1e-4)
    assert "new: observation['cards']" in summary


def test_what_cannot_be_kept_is_said():
    before = Dict(map=grid(2), screen=PIXELS, speed=VECTOR, old=THREE)
    after = Dict(map=grid(2, 7), screen=Box(0, 255, (32, 24, 3), np.uint8), speed=VECTOR)
    _, new, summary = forked(Spaces(before, THREE), Spaces(after, THREE))
    assert summary == (
        "kept: observation['speed'], action; kept in part: observation['map']; new: observation['screen']; "
        "dropped: observation['old'], observation['screen']"
    )
    assert all(each.isfinite().all() for each in outputs(new, sample(new)))


def test_a_large_image_is_shrunk_as_usual_if_the_origin_had_none():
    after = Dict(m=VECTOR, screen=Box(0, 255, (120, 160, 3), np.uint8))
    assert forked(Spaces(Dict(m=VECTOR), THREE), Spaces(after, THREE))[1].spaces.image_size == 84


def test_a_custom_model_is_matched_by_place():
    spaces = Spaces(VECTOR, THREE), Spaces(Box(-1, 1, (5,)), THREE)
    old, new, summary = forked(*spaces, factory=models.three_by_64)
    seen = sample(new)
    torch.testing.assert_close(outputs(new, seen), outputs(old, seen[:3]), atol=1e-4, rtol=1e-4)
    assert "by name and place" in summary
