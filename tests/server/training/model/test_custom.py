"""What a user's modules get, and what they may return."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

from rl_server.config.settings import ModelSettings
from rl_server.training.algo.learner import Learner
from rl_server.training.model.actor_critic import Actor, Steps, make_networks
from rl_server.training.model.bodies import ModelError
from rl_server.training.model.embeddings import embedded_counts
from rl_server.training.model.examples import example_observations
from rl_server.training.model.onnx_export import export_graph
from rl_shared.errors import Error
from rl_shared.spaces.layout import Spaces
from tests.support.games import DISCRETE, EVERYTHING, fragment, records
from tests.support.learners import CPU, Loop, flat, settings, update
from tests.support.models import Calling

MIXED = Spaces(Box(-10, 10, (4,)), Dict(aim=Box(-1, 1, (1,)), fire=Discrete(2), move=MultiDiscrete([2, 3])))


def giving(function):
    return Calling(nn.Linear(4, 8), function)


class Spy(nn.Module):
    def __init__(self, raw_fields=()):
        super().__init__()
        self.raw_fields = raw_fields

    def forward(self, observation):
        self.got = observation
        return torch.zeros(2, 1)


@pytest.mark.parametrize("names", [True, ["z", "nested", 7, "a", "switch"]], ids=str)
def test_raw_fields_arrive_as_the_game_gave_them(names):
    spaces, spy, sent = Spaces(EVERYTHING, Discrete(2)), Spy(names), EVERYTHING.sample()
    actor = Actor(spaces, ModelSettings(), spy)
    actor.preprocessor.normalisers[0].mean.fill_(5)
    actor.network.body(actor.preprocessor(flat(spaces, sent)))
    for got, value, dtype in (
        (spy.got["z"], sent["z"], torch.int64),
        (spy.got["nested"][0], sent["nested"][0], torch.int64),
        (spy.got[7]["flags"], sent[7]["flags"], torch.int64),
        (spy.got[7]["level"], np.float32(sent[7]["level"]), torch.float32),
        (spy.got["a"], sent["a"], torch.int64),
        (spy.got["switch"], sent["switch"], torch.bool),
    ):
        assert (got.dtype, got[0].tolist()) == (dtype, value.tolist())


def test_the_actor_gets_neither_the_critics_fields_nor_their_spaces():
    space, actor, critic, given = Tuple([Discrete(5), Box(0, 9, (1,)), Discrete(7)]), Spy(0), Spy(), []

    def factory(observation_space, action_space, critic_space):
        given.extend((observation_space, critic_space))
        return actor, critic

    spaces = Spaces(space, Discrete(2))
    networks = make_networks(spaces, ModelSettings(critic_only="0"), factory)
    networks[0].preprocessor.normalisers[0].mean.fill_(2)
    inputs = networks[0].preprocessor(flat(spaces, (4, [2.5], 6)).expand(2, -1))
    networks[0].network.body(inputs)
    networks[1](inputs, [])
    assert given == [Tuple(space.spaces[1:]), space]
    assert [[each[0].item() for each in spy.got] for spy in (actor, critic)] == [[2.5, 6], [4, 0.5, 6]]


@pytest.mark.parametrize(
    ("logits", "places"),
    [
        (lambda x: {"move": x[:, :5]}, [2, 3, 4, 5, 6]),
        (lambda x: {"move": [None, x[:, :3]], "aim": x[:, 3:4], "fire": None}, [7, 4, 5, 6]),
        (lambda x: x, [*range(8)]),
    ],
)
def test_a_models_own_logits_are_used_exactly_where_it_names_them(logits, places):
    module = giving(lambda x: {"features": x, "logits": logits(x)})
    actor, observations = Actor(MIXED, ModelSettings(), module), torch.randn(3, 4)
    outputs, own = actor(Steps(observations)).outputs, module.layer(observations)
    expected = own[:, [3, 0, 1, 2]] if places[0] == 7 else own[:, : len(places)]
    assert outputs[:, places].equal(expected)
    assert outputs.shape == (3, 9)


@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
def test_a_pointer_that_forbids_its_padding_with_minus_infinity_trains_and_is_streamed(algo):
    def pointer(x):
        return {"logits": x[:, :3].masked_fill(torch.tensor([False, True, False]), -torch.inf)}

    def game(episode, rng):
        seen = rng.uniform(-1, 1, 4)
        episode.reward(episode.act(seen) == 2 * (seen[0] > 0))
        episode.end()

    loop = Loop(DISCRETE, algo, "train.lr=0.05", factory=lambda *_: giving(pointer))
    loop.learn(game, 8)
    assert loop.score(game) > 0.9


@pytest.mark.parametrize("memory", ["model.memory=none", "model.memory=lstm"])
def test_a_shared_trunk_learns_from_the_values_and_the_critics_head_stays_on_the_server(memory):
    trunk, head = nn.Linear(4, 8), nn.Linear(8, 1)

    def factory(*_):
        return Calling(trunk, torch.tanh), nn.Sequential(trunk, nn.Tanh(), head, nn.Flatten(0))

    learner = Learner(DISCRETE, settings(memory, "train.entropy=0"), factory, CPU, seed=0)
    before = [each.weight.clone() for each in (trunk, head)]
    # With one legal choice the policy has no gradient, so only the value loss can move the trunk.
    size = learner.module.actor.memory_size
    forced = {"masks": np.tile([True, False, False], (64, 1)), "actions": np.zeros((64, 1), np.float32)}
    update(learner, [fragment(64, memory_size=size, log_probs=np.zeros(64, np.float32), **forced)])
    assert [each.weight.equal(old) for each, old in zip((trunk, head), before, strict=True)] == [False, False]
    sent = learner.module.actor.weights().values()
    assert [any(each.weight is x for x in sent) for each in (trunk, head)] == [True, False]
    adam = [
        name for name in learner.snapshot() if name.startswith("adam.") and name.endswith("weight.exp_avg")
    ]
    assert [name for name in adam if ".body." in name] == [
        "adam.actor.network.body.module.layer.weight.exp_avg",
        "adam.critic.body.module.2.weight.exp_avg",
    ]


def test_a_custom_critic_may_go_with_the_built_in_actor():
    loop = Loop(DISCRETE, factory=lambda *_: (None, nn.Linear(4, 8)))
    assert len(loop.trainer.policy.keyframe.data) < 100
    assert np.isfinite(loop.train([fragment(64)])["vf_loss"])


def test_what_a_released_client_uploads_after_a_termination_never_reaches_the_model():
    learner = Learner(DISCRETE, settings(), None, CPU, seed=0)
    seen = np.zeros((9, 4))
    seen[-1] = np.nan
    ended = dataclasses.replace(fragment(8), terminated=True, observations=records(seen))
    assert np.isfinite(update(learner, [ended])["vf_loss"])


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        (giving(lambda x: {"logits": {"fire": x[:, :2]}}), {}, "only part of the action"),
        (giving(lambda x: {"logits": x}), {"memory": "lstm"}, "model.memory could not affect"),
        (giving(lambda x: {"logits": {"fire": x}}), {}, r"logits\['fire'\] must be \[batch, 2\].*\(2, 8\)"),
        (giving(lambda x: {"logits": {"jump": x}}), {}, "has the key 'jump'"),
        (giving(lambda x: {"logits": {"move": [x]}}), {}, "has 1 parts, but the action has 2"),
        (giving(lambda x: {"features": x, "value": x}), {}, "a dict with 'features' or 'logits'"),
        ((None, giving(lambda x: x[:, :, None])), {}, r"critic must return values.*\(2, 8, 1\)"),
        ((None, nn.Linear(3, 1)), {}, "the custom critic failed on a batch of 2"),
        (Spy(["hp"]), {}, "raw_fields names 'hp', which is not in the observation"),
    ],
)
def test_a_module_that_breaks_the_contract_is_refused_with_the_reason(made, options, message):
    with pytest.raises(Error, match=message):
        make_networks(MIXED, ModelSettings(**options), lambda *_: made)


def test_a_model_that_is_never_finite_is_refused():
    with pytest.raises(ModelError, match="NaN or an infinity on each of 8 observations"):
        export_graph(Actor(DISCRETE, ModelSettings(), giving(lambda x: (-1 - x.abs()).sqrt())))


def test_models_are_checked_on_members_of_the_space_with_mixed_flags():
    space = Dict(
        count=Discrete(5),
        far=Box(1000, np.inf, (2,), np.int64),
        flags=MultiBinary((3, 2)),
        other=EVERYTHING,
        same=Box(7, 7, (1,)),
        shown=Box(0, 1, (4,)),
    )
    layout = Spaces(space, Discrete(2)).observations
    rows = example_observations(layout.leaves, 20).numpy()
    values = {leaf.path: rows[:, start : start + leaf.size] for leaf, start in layout.starts()}
    for leaf in layout.leaves:
        low, high = (leaf.space.low.ravel(), leaf.space.high.ravel()) if leaf.is_box else (0, leaf.counts - 1)
        own = values[leaf.path]
        assert ((low <= own) & (own <= high) & ((own == own.round()) | (leaf.dtype.kind == "f"))).all()
    assert set(values["count",].flat) == {1, 2, 3}
    assert (values["flags",].reshape(20, 3, 2).sum(2) == 1).all()
    assert [0, 0, 1, 1] in np.sort(values["shown",]).tolist()


@pytest.mark.parametrize(
    ("counts", "embedded"),
    [
        ([500, 1024, 3], []),
        ([67] * 283, []),
        ([50_000] * 64 + [3, 1025], [1025, 50_000]),
        ([200] * 1000 + [20] * 1000 + [300], [200]),
        ([3] * 100_000, []),
    ],
    ids=lambda each: str(each[:2]),
)
def test_choices_are_embedded_if_they_are_wide_or_many(counts, embedded):
    assert embedded_counts(np.array(counts)) == embedded


def test_slots_of_one_vocabulary_share_a_table_in_the_actor_and_in_the_critic():
    space = Dict(hand=MultiDiscrete([5000, 3, 5000]), last=Discrete(5000), story=MultiDiscrete([2**22] * 2))
    with torch.device("meta"):
        networks = make_networks(Spaces(space, Discrete(2)), ModelSettings(), None)
    for body in networks[0].network.body, networks[1].body:
        assert [(each.slots.tolist(), each.table.shape) for each in body.embeddings] == [
            ([0, 2, 3], (5000, 16)),
            ([4, 5], (2**22, 2)),
        ]
        assert body.table.shape == (3, 256)
