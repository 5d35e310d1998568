import numpy as np
import pytest
import torch
import zstandard
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from rl_client.acting.inputs import Inputs
from rl_client.acting.policy import load_runtime
from rl_server.config.settings import FirstImageModelSettings
from rl_server.training.model.actor_critic import Actor, Steps
from rl_server.training.trainer import Trainer
from rl_shared.spaces import images
from rl_shared.spaces.layout import Spaces
from tests.support.learners import CPU, Loop, settings
from tests.support.screens import SCREEN


def test_the_graph_for_full_frames_shrinks_them_as_a_client_does():
    fields = {
        "a": Box(-1, 1, (3,)),
        "colour": Box(0, 255, (50, 70, 3), np.uint8),
        "grey": Box(0, 1, (2, 45, 33)),
        "teams": Box(-3, 3, (48, 73), np.int8),
        "z": Discrete(4),
    }
    full = Spaces(Dict(fields), Discrete(5))
    policy = Trainer(settings("model.image_size=24"), CPU, None, full).policy
    assert [(each.height, each.width) for each in policy.model.shrunk.sizes] == [(17, 24), (24, 18), (16, 24)]
    weights = policy.replica.floats() | {"network.last.weight": np.eye(5, 32, dtype=np.float32)}

    def outputs(graph, spaces, record):
        observation = spaces.observations.flatten(np.frombuffer(record, spaces.observations.dtype))
        return load_runtime(zstandard.decompress(graph)).run(None, weights | {"observation": observation})[0]

    full.observation.seed(0)
    value = full.observation.sample()
    value["teams"] *= np.random.default_rng(0).random((48, 73)) < 0.1
    record = Inputs(full).observation(value)
    small = images.converted(record, full.observations, policy.spaces.observations)
    expected = outputs(policy.model.shrunk.graph, policy.spaces, small)
    assert expected.any()
    assert outputs(policy.model.graph, full, record) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("assignments", "shape"), [((), (120, 160, 3)), (("model.image_size=32",), (24, 32, 3))]
)
def test_a_custom_model_gets_the_games_own_frames_unless_a_size_is_set(assignments, shape):
    def make(observation_space, _):
        assert observation_space.shape == shape
        return nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 2))

    assert Trainer(settings(*assignments), CPU, make, SCREEN).policy.spaces.observation.shape == shape


@pytest.mark.parametrize("shape", [(3, 24, 160), (3, 47, 400), (3, 40, 40), (3, 84, 84), (3, 7, 900)])
def test_no_shape_makes_the_first_feature_map_much_larger_than_a_squares(shape):
    actor, cells = Actor(Spaces(Box(0, 1, shape), Discrete(2)), settings().model), []
    actor.network.body.convolutions[0].layers[0].register_forward_hook(
        lambda *call: cells.append(call[2][0, 0].numel())
    )
    actor(Steps(torch.zeros(1, np.prod(shape))))
    assert cells[0] <= 2 * 21 * 21


def test_stored_weights_keep_the_layers_that_they_were_trained_with():
    space = Dict(image=Box(0, 255, (24, 160), np.uint8), health=Box(0, 1, (1,)))
    weights = Actor(Spaces(space, Discrete(2)), FirstImageModelSettings()).weights()
    assert weights["network.body.convolutions.0.0.weight"].shape == (16, 1, 3, 3)
    assert weights["network.body.first.weight"].shape == (256, 1 + 32 * 3 * 20)
    assert not any("fields" in name for name in weights)


def test_a_field_is_learned_beside_an_image_of_noise():
    noise = Box(0, 255, (24, 24, 3), np.uint8, seed=0)

    def game(episode, rng):
        cue = rng.integers(4)
        episode.reward(episode.act({"cue": cue, "image": noise.sample()}) == cue)
        episode.end()

    loop = Loop(
        Spaces(Dict(cue=Discrete(4), image=noise), Discrete(4)), "model.hidden=256,256", "train.epochs=8"
    )
    loop.learn(game, updates=2, steps=512)
    assert loop.score(game) >= 0.9
