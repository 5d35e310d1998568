"""The trainer against the real client's inference, with no network between them."""

import numpy as np
import pytest
import torch

from rl_client.distributions import distribution_for
from rl_client.follower import Follower
from rl_server.learning.export import ExportError, check_graph, export_graph
from rl_server.learning.learner import DivergedError
from rl_server.learning.model import Actor, Critic
from rl_server.learning.moments import Moments
from rl_server.stream.encoder import as_tensors
from rl_server.trainer import Trainer
from rl_shared.errors import RefusedError
from rl_shared.messages import Delta
from tests.support.games import CONTINUOUS, DISCRETE, fragment
from tests.support.learners import CPU, learner, settings, update

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


class Loop:
    """A trainer, and a client that follows its stream."""

    def __init__(self, spaces, *assignments, device="cpu"):
        self.trainer = Trainer(spaces, settings(*assignments), torch.device(device))
        self.follower = Follower(b"run", self.trainer.start.model)
        self.distribution, self.rng = distribution_for(spaces), np.random.default_rng(0)

    def train(self, fragments):
        made = self.trainer.train(fragments)
        self.follower.apply(Delta(self.follower.version + 1, made.replica.checksum, made.data))

    def choose(self, observations, masks=None):
        policy = self.follower.policy()
        masks = [None] * len(observations) if masks is None else masks
        pairs = [
            self.distribution.choose(policy(o), m, self.rng) for o, m in zip(observations, masks, strict=True)
        ]
        return np.array([sample for sample, _ in pairs]), np.float32([log_prob for _, log_prob in pairs])


@pytest.mark.parametrize(("spaces", "masked"), [(DISCRETE, False), (DISCRETE, True), (CONTINUOUS, False)])
def test_client_and_learner_agree_on_log_probabilities(spaces, masked):
    loop = Loop(spaces, "train.lr=0.02")
    for seed in range(4):
        loop.train([fragment(64, spaces, seed)])
    observations = 3 * fragment(200, spaces, seed=9).observations - 5
    masks = np.resize([True, False, True, True, True], (201, 3)) if masked else None
    samples, log_probs = loop.choose(observations, masks)

    loop.trainer.learner.start_from(as_tensors(loop.follower.replica))
    module = loop.trainer.learner.module
    batch = {"obs": torch.from_numpy(observations)} | ({"action_mask": torch.tensor(masks)} if masked else {})
    outputs = module.forward_train(batch)["action_dist_inputs"].detach()
    samples = torch.from_numpy(samples)
    assert log_probs.std() > 0.1
    in_rllibs_loss = module.get_train_action_dist_cls().from_logits(outputs).logp(samples)
    assert in_rllibs_loss.numpy() == pytest.approx(log_probs, abs=2e-5)
    assert module.actor.distribution(outputs).log_prob(samples).numpy() == pytest.approx(log_probs, abs=2e-5)


@devices
@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
@pytest.mark.parametrize(("reward", "scale"), [(1, 1), (300_000, 1000)])
def test_a_guessing_game_is_learned_at_any_scale_of_rewards_and_observations(algo, reward, scale, device):
    loop = Loop(DISCRETE, algo, "train.lr=0.005", "train.epochs=6", device=device)
    assert loop.trainer.start.device.startswith(device)
    for _ in range(20):
        answers = loop.rng.integers(3, size=200)
        observations = scale * (np.eye(4, dtype=np.float32)[answers] + 5)
        actions, log_probs = loop.choose(observations)
        rewards = np.float32(reward * (actions == answers))
        columns = {"actions": actions, "log_probs": log_probs, "rewards": rewards}
        loop.train(
            [
                fragment(
                    1,
                    terminated=True,
                    observations=observations[[i, i]],
                    **{k: v[[i]] for k, v in columns.items()},
                )
                for i in range(200)
            ]
        )
    assert (actions == answers).mean() > 0.9


def test_the_entropy_bonus_cannot_widen_an_action_without_end():
    trained = learner("train.entropy=100", "train.lr=0.1", "train.epochs=30", spaces=CONTINUOUS)
    update(trained, [fragment(32, CONTINUOUS)])
    assert trained.module.actor.head.log_std.tolist() == [0.5, 0.5]


def test_a_failed_update_leaves_learner_and_stream_as_they_were():
    loop = Loop(DISCRETE)
    loop.train([fragment(32)])
    before = loop.trainer.learner.snapshot()
    with pytest.raises(DivergedError):
        loop.train([fragment(2, rewards=np.float32([1, np.nan]))])
    torch.testing.assert_close(loop.trainer.learner.snapshot(), before, rtol=0, atol=0)
    loop.train([fragment(32)])
    assert loop.follower.version == 2


def test_a_model_past_the_limit_is_refused_before_it_is_built():
    with pytest.raises(RefusedError, match="past the limit"):
        Trainer(DISCRETE, settings("model.hidden=1000000,1000000"), CPU)


def test_the_graph_holds_no_weights_or_paths_and_is_checked_against_torch():
    actor = Actor(DISCRETE, (256, 256))
    graph = export_graph(actor, (4,))
    assert len(graph) < 4000
    assert b".py" not in graph
    actor.head.layers[1] = torch.nn.ReLU()
    with pytest.raises(ExportError):
        check_graph(graph, actor, (4,))


def test_moments_in_pieces_equal_moments_at_once():
    samples, moments = 1e6 + torch.randn(100, 3, dtype=torch.float64).cumsum(0), Moments((3,))
    for piece in samples.split([1, 60, 39]):
        moments.add(piece)
    torch.testing.assert_close((moments.std, moments.mean), torch.std_mean(samples, dim=0, correction=0))


def test_rescaling_the_critic_changes_no_prediction():
    critic, features = Critic(DISCRETE, (8,)), torch.randn(5, 4)
    critic.rescale(torch.tensor([1.0, 30.0]))
    before = critic.in_reward_units(critic(features))
    critic.rescale(torch.tensor([-500.0, 90.0]))
    torch.testing.assert_close(critic.in_reward_units(critic(features)), before, rtol=0, atol=1e-3)
