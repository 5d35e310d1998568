"""Wide ids, raw inputs and fields for the critic alone, through a real server."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_client import ExportedPolicy, InputError, RefusedError
from rl_server.storage import checkpoints
from rl_server.storage.data_folder import DataFolder
from rl_shared.spaces.layout import Spaces
from tests.support.games import play, trains_further
from tests.support.waiting import bounded_by_steps

MODELS = "model.custom=tests.support.models"
WORDS = Spaces(MultiDiscrete([50_000] * 64), Discrete(2))


def learn(client, draw):
    """Plays one-step episodes until training has finished. `draw` gives an observation and its right action.

    Returns the share of right actions afterwards.
    """
    rng = np.random.default_rng(0)
    while client.wait_for_learner(60):
        (observation, right), episode = draw(rng), client.episode()
        episode.reward(episode.act(observation) == right)
        episode.end()
    tests = [draw(rng) for _ in range(200)]
    return np.mean([client.episode(explore=False).act(seen) == right for seen, right in tests])


@bounded_by_steps
@pytest.mark.long
def test_the_built_in_model_learns_a_word_in_any_of_64_slots_of_50_000(serve, join):
    def sentence(rng):
        words, word = np.zeros(64, int), rng.integers(2)
        words[rng.integers(64)] = 49_998 + word
        return words, word

    server = serve("stop.steps=3000", "train.minibatch_size=32", "train.epochs=4", "model.hidden=64")
    client = join(server, WORDS, seed=0)
    # The table is generated from a seed, and is not downloaded.
    assert client.status().bytes_received < 20_000
    assert learn(client, sentence) > 0.9
    assert 50_000 * 32 < server.policy()["parameters"] < 50_000 * 35


def test_a_custom_model_with_its_own_embedding_takes_as_many_words(serve, join):
    server = serve(f"{MODELS}:reader")
    trains_further(join(server, WORDS))
    assert server.policy()["error"] is None


def test_wide_choices_stay_one_hot_for_weights_that_were_stored_so(serve, join, tmp_path):
    spaces, one_hot = Spaces(Discrete(2000), Discrete(2)), 2000 * 16 + 16 * 2 + 2
    first = serve("model.embeddings=false", f"data_dir={tmp_path}")
    join(first, spaces)
    first.stop()
    sizes = []
    for server in serve(f"start_from={tmp_path}"), serve():
        trains_further(join(server, spaces))
        sizes.append(server.policy()["parameters"])
    assert sizes == [one_hot, 2000 * 16 + 16 * 16 + 16 + 16 * 2 + 2]


@pytest.mark.parametrize(("first_replay", "later_replay"), [("off", "auto"), ("auto", "off")])
def test_a_grid_is_pooled_if_its_policy_began_with_replay(serve, join, tmp_path, first_replay, later_replay):
    spaces, sizes = Spaces(Box(0, 1, (6, 7, 2), bool), Discrete(7)), []
    for replay, source in (
        (first_replay, "data_dir"),
        (later_replay, "data_dir"),
        (later_replay, "start_from"),
    ):
        server = serve(f"train.replay={replay}", f"{source}={tmp_path}")
        trains_further(join(server, spaces))
        sizes.append(server.policy()["parameters"])
        server.stop()
    flat = (18 * 16 + 16) + (144 * 32 + 32) + (42 * 32 * 16 + 16) + (16 * 7 + 7)
    pooled = (18 * 16 + 16) + (16 * 32 + 3 * 32) + ((32 + 84) * 16 + 16) + (16 * 7 + 7)
    assert sizes == 3 * [flat if first_replay == "off" else pooled]


def test_a_board_with_a_mask_is_not_pooled(serve, join):
    board = Dict(observation=Box(0, 1, (6, 7, 2), bool), action_mask=Box(0, 1, (7,), bool))
    sizes = {}
    for pool_grids in ("", "true", "false"):
        server = serve(*([f"model.pool_grids={pool_grids}"] if pool_grids else []))
        join(server, Spaces(board, Discrete(7)))
        sizes[pool_grids] = server.policy()["parameters"]
    assert sizes[""] == sizes["false"] != sizes["true"]


def test_a_new_critic_has_embeddings_though_the_exported_actor_needed_none(serve, join, tmp_path):
    spaces = Spaces(Dict(own=Discrete(4), words=MultiDiscrete([5000] * 64)), Discrete(2))
    first = serve("model.critic_only=words", f"data_dir={tmp_path}")
    join(first, spaces)
    first.stop()
    server = serve("model.critic_only=words", f"start_from={tmp_path}")
    join(server, spaces)
    stored = checkpoints.newest(DataFolder(server.data_dir).policy("default").checkpoints)
    assert stored.arrays["learner.module.critic.body.embeddings.0.table"].shape == (5000, 16)


def test_a_critic_too_large_for_the_server_is_refused_before_it_is_built(serve, join, monkeypatch):
    memory = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(total=64 << 30))
    monkeypatch.setattr("rl_server.training.model.bodies.psutil", memory)
    spaces = Spaces(Dict(own=Discrete(4), words=MultiDiscrete(2**24 - np.arange(1000))), Discrete(2))
    with pytest.raises(RefusedError, match="past the limit of 4,294,967,296 that the server's memory sets"):
        join(serve("model.critic_only=words"), spaces)


def test_an_attention_model_with_padding_flags_trains_though_games_end_with_no_units(serve, join):
    server = serve(f"{MODELS}:Squad", "train.batch_size=32")
    client = join(server, Spaces(Dict(units=Box(-1, 1, (2, 4)), empty=MultiBinary(2)), Discrete(2)))
    rng = np.random.default_rng(0)
    while client.status().version < 2:
        client.wait_for_learner(60)
        episode = client.episode()
        episode.reward(episode.act({"units": rng.uniform(-1, 1, (2, 4)), "empty": [0, rng.integers(2)]}))
        episode.end({"units": np.zeros((2, 4)), "empty": [1, 1]})
    assert server.policy()["error"] is None


@bounded_by_steps
def test_a_model_gets_an_index_as_the_game_gave_it(serve, join):
    def card(rng):
        number = rng.integers(100, 110)
        return {"card": [number]}, number % 2

    server = serve(f"{MODELS}:Lookup", "stop.steps=1500", "train.lr=0.02")
    assert (
        learn(join(server, Spaces(Dict(card=Box(100, 109, (1,), np.int16)), Discrete(2)), seed=0), card) == 1
    )


POKER = Spaces(
    Dict(deck=Box(0, 1000, (2,)), own=Discrete(2), table=Tuple([Discrete(2), Box(-1, 1, (2,))])), Discrete(2)
)
HIDDEN = "model.critic_only=table.0, deck"


@bounded_by_steps
def test_only_the_critic_sees_its_fields_and_the_export_does_not_ask_for_them(serve, join, tmp_path):
    settings = f"data_dir={tmp_path}", "train.lr=0.01", "train.value_lr=0.01", "stop.steps=2500"
    server, rng = serve(HIDDEN, *settings), np.random.default_rng(0)
    client = join(server, POKER, seed=0, previous_actions=1)
    while client.wait_for_learner(60):
        own, theirs, deck, episode = (
            rng.integers(2),
            rng.integers(2),
            rng.uniform(0, 1000, 2),
            client.episode(),
        )
        action = episode.act({"deck": deck, "own": own, "table": (theirs, [0, 0])})
        episode.reward((action == own) + 3 * theirs + deck[1] / 200)
        episode.end()
    # Nearly all of the variance is in the hidden fields.
    assert server.policy()["last_update"]["explained_variance"] > 0.85
    server.stop()

    file = DataFolder(tmp_path).policy("default").latest
    policy = ExportedPolicy(file)
    assert policy.observation_space == Dict(own=Discrete(2), table=Tuple([Box(-1, 1, (2,))]))
    runtime = onnxruntime.InferenceSession(file)
    for own in range(2):
        shipped, whole = {"own": own, "table": [[0, 0]]}, {"deck": None, "own": own, "table": (9, [0, 0])}
        assert [policy.episode().act(each) for each in (shipped, whole)] == [own, own]
        assert policy.act_batch([policy.episode(), policy.episode()], [shipped, whole]) == [own, own]
        (logits,) = runtime.run(None, {"observation": np.float32([[own, 0, 0, 0]])})
        for hidden in 0, 1:
            seen = np.float32([[1000 * hidden, 7, own, 0, hidden, 0, 0]])
            assert client._session.policy.run_one(seen.tobytes(), b"")[0] == pytest.approx(logits[0])

    with pytest.raises(InputError, match=r"model.critic_only is \['deck'\] now"):
        serve("model.critic_only=deck", *settings)
    assert serve("model.critic_only=['deck', 'table.0']", *settings).policy()["steps_trained"] >= 2500
    # Another run starts from the export, though its critic has other fields.
    other = Spaces(Dict(**POKER.observation.spaces | {"deck": Discrete(9)}), POKER.action)
    heir = join(serve(HIDDEN, f"start_from={file}"), other, previous_actions=1)
    assert heir.episode(explore=False).act({"deck": 0, "own": 1, "table": (0, [0, 0])}) == 1
    play(heir, 10)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("dek", "names 'dek', which is not in the observation. Its fields are action_mask, deck"),
        ("action_mask", "which a shipped game needs"),
        ("action_mask,deck", "leaves the actor nothing"),
    ],
)
def test_a_wrong_field_for_the_critic_is_refused(names, message, serve, join):
    server = serve(f"model.critic_only={names}")
    with pytest.raises(RefusedError, match=message):
        join(server, Spaces(Dict(action_mask=MultiBinary(2), deck=Discrete(2)), Discrete(2)))
    assert server.get("/api/status")["policies"] == {}
