import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import distributions, nn

from rl_server.config.settings import ModelSettings
from rl_server.training.encoder.first_version import as_tensors
from rl_server.training.model.actor_critic import Actor, Steps
from rl_server.training.model.bodies import ModelError
from rl_server.training.model.distribution import DistributionFactory
from rl_server.training.model.onnx_export import check_graph, export_graph
from rl_server.training.trainer import Trainer
from rl_shared.spaces.layout import Spaces
from tests.support.games import DISCRETE, NESTED, fragment
from tests.support.learners import CPU, Loop, flat, settings
from tests.support.models import Doing, Habits, branching


@pytest.mark.parametrize(
    ("space", "setting", "expected"),
    [
        (Box(0, 1, (240, 320, 1)), "auto", (1, 240, 320)),
        (Box(0, 1, (4, 84, 84)), "auto", (4, 84, 84)),
        (Box(0, 1, (4, 30, 41, 3)), "auto", (12, 30, 41)),
        (Box(0, 1, (2, 3, 30, 41)), "auto", (6, 30, 41)),
        (Box(0, 1, (17, 900)), "auto", (1, 17, 900)),
        (Box(0, 1, (8, 8, 111)), "auto", (111, 8, 8)),
        (Box(0, 1, (19, 8, 8)), "auto", (19, 8, 8)),
        (MultiBinary((6, 7, 2)), "auto", (2, 6, 7)),
        (Box(0, 1, (6, 7, 20)), "channels_last", (20, 6, 7)),
        (Box(0, 1, (3, 3, 2)), "auto", None),
        (Box(0, 1, (10, 40)), "auto", None),
        (Box(0, 1, (84, 84, 3)), "none", None),
    ],
    ids=str,
)
def test_images_are_told_by_their_shape_and_any_size_gives_a_modest_model(space, setting, expected):
    spaces = Spaces(space, Discrete(2))
    actor = Actor(spaces, ModelSettings(images=setting))
    assert [image.shape for image in actor.preprocessor.images] == ([expected] if expected else [])
    assert actor(Steps(flat(spaces, space.sample()))).outputs.shape == (1, 2)
    assert expected is None or sum(p.numel() for p in actor.parameters()) < 1e6


def test_a_channel_holds_its_own_pixels():
    spaces, frames = (
        Spaces(Box(0, 1, (2, 6, 7, 3)), Discrete(2)),
        np.random.default_rng(0).random((2, 6, 7, 3)),
    )
    (image,) = Actor(spaces, ModelSettings(normalise=False)).preprocessor(flat(spaces, frames)).images
    assert image[0, 4].numpy() == pytest.approx(frames[1, :, :, 1])


def test_a_custom_model_gets_each_part_in_the_form_of_its_space():
    class Spy(nn.Module):
        def forward(self, observation):
            self.got = observation
            return observation[1].flatten(1)

    spy, (sent, picture) = Spy(), NESTED.observation.sample()
    Actor(NESTED, ModelSettings(normalise=False), spy)(Steps(flat(NESTED, (sent, picture))))
    got, pixels = spy.got
    assert pixels[0].numpy() == pytest.approx(picture / 255, abs=1e-6)
    assert (got["z"].dtype, got["z"].tolist()) == (torch.int64, [sent["z"] + 2])
    assert got["nested"][0][0].tolist() == (sent["nested"][0] - [[1, 1], [-7, 4]]).tolist()
    assert got[7]["flags"][0].tolist() == sent[7]["flags"].tolist()
    assert (got[7]["level"].tolist(), got["a"][0].tolist()) == (
        pytest.approx([float(sent[7]["level"])]),
        sent["a"].tolist(),
    )


def test_a_custom_models_own_first_weights_reach_the_client():
    layer = nn.Linear(4, 8)
    given = layer.weight.detach().clone()
    held = as_tensors(Loop(DISCRETE, factory=lambda *_: layer).receiver.shared.replica)
    torch.testing.assert_close(held["network.body.module.weight"], given, rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (lambda *_: "a model", "returned a str, not a torch.nn.Module"),
        (lambda *_: nn.Linear(5, 8), "failed on a batch of 2 observations.*shapes"),
        (lambda *_: Doing(lambda _, x: (x, x)), r"must return features \[batch, n\].*tuple"),
        (branching, "does not export to ONNX.*data-dependent"),
        (lambda *_: Doing(lambda _, x: x + torch.randn_like(x)), "disagrees with torch"),
        (lambda *_: Doing(lambda self, x: x * self.calls), "disagrees with torch"),
    ],
)
def test_a_model_that_clients_could_not_run_is_refused_with_the_reason(factory, reason):
    with pytest.raises(ModelError, match=reason):
        Trainer(settings(), CPU, factory, DISCRETE)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
def test_a_model_of_many_habits_trains_and_its_replica_follows(algo):
    loop = Loop(DISCRETE, algo, "train.lr=0.003", factory=Habits)
    figures = [loop.train([fragment(256, seed=seed)]) for seed in range(3)][-1]
    assert 0 < figures["replica_kl"] < 0.3 * figures["update_kl"]


def test_a_model_past_the_limit_is_refused_before_it_is_built():
    with pytest.raises(ModelError, match="past the limit"):
        Trainer(settings("model.hidden=1000000,1000000"), CPU, None, DISCRETE)


def test_the_graph_holds_no_weights_or_paths_and_is_checked_against_torch():
    actor = Actor(DISCRETE, ModelSettings())
    graph = export_graph(actor)
    assert len(graph) < 4000
    assert b".py" not in graph
    actor.network.body.activations = nn.ModuleList(nn.ReLU() for _ in actor.network.body.activations)
    with pytest.raises(ModelError, match="disagrees"):
        check_graph(graph, actor)


def test_integers_are_looked_up_and_never_written_out_as_one_hot():
    spaces = Spaces(MultiDiscrete([67] * 283), Discrete(2))
    actor, observation = Actor(spaces, ModelSettings(hidden=(8,))), spaces.observation.sample()
    one_hot = nn.functional.one_hot(torch.from_numpy(observation), 67).flatten().float()
    seen = actor.preprocessor(flat(spaces, observation))
    assert (spaces.observations.dtype.itemsize, len(one_hot), seen.choices.shape) == (283, 18_961, (1, 283))
    torch.testing.assert_close(
        actor.network.body(seen).features[0], (one_hot @ actor.network.body.table).tanh()
    )


def test_the_distribution_agrees_with_torchs_own():
    spaces = Spaces(Discrete(1), NESTED.action)
    layout, (one, other) = spaces.actions, torch.randn(2, 5, spaces.actions.outputs, dtype=torch.float64)

    def parts(outputs):
        *logits, mean, log_std = outputs.split([*layout.counts, layout.numbers, layout.numbers], dim=1)
        gaussian = distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)
        return [*(distributions.Categorical(logits=each) for each in logits), gaussian]

    ours, samples = DistributionFactory(layout).from_logits(one), [part.sample() for part in parts(one)]
    close = torch.testing.assert_close
    close(
        ours.logp(torch.column_stack(samples)),
        sum(p.log_prob(s) for p, s in zip(parts(one), samples, strict=True)),
    )
    close(ours.entropy(), sum(part.entropy() for part in parts(one)))
    close(
        ours.kl(DistributionFactory(layout).from_logits(other)),
        sum(map(distributions.kl_divergence, parts(one), parts(other))),
    )
