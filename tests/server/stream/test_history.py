from rl_server.stream.history import EncodedVersion, History
from rl_shared.protocol.messages import Delta, Holding, Keyframe
from rl_shared.weights import delta, edits
from tests.support.edits import random_edits
from tests.support.learners import small_policy


def history_of(deltas, delta_bytes, keyframe_bytes, keyframe_every):
    start = small_policy()
    history = History(start.replica, start.model.seed, start.keyframe)
    for version in range(1, deltas + 1):
        keyframe = bytes(keyframe_bytes) if version % keyframe_every == 0 else None
        history.append(EncodedVersion(bytes(delta_bytes), start.replica, keyframe))
    return history


def test_the_cheaper_of_deltas_and_a_keyframe_is_chosen():
    history = history_of(105, 1000, 10_000, keyframe_every=50)
    assert [type(history.after(v)) for v in (None, 0, 90, 91, 104)] == [Keyframe] * 3 + [Delta] * 2
    assert history.after(None).version == 100


def test_a_keyframe_that_is_nearly_in_is_finished_though_a_newer_one_has_come():
    history = history_of(100, 1000, 20_000, keyframe_every=10)
    older = history.keyframe(90)
    assert [history.after(None, (older, had)).version for had in (1000, 19_000)] == [100, 90]


def test_history_is_bounded_in_deltas_and_in_bytes():
    history = history_of(5000, 10, 100, keyframe_every=100)
    held = [history.knows(Holding(b"", version, history.replica.checksum)) for version in (999, 1000)]
    assert held == [False, True]
    history = history_of(20, 3 << 20, 100, keyframe_every=2)
    assert history.version - history.oldest == 4


def test_any_recent_version_can_be_had_again_exactly():
    start = small_policy()
    replicas, history = [start.replica], History(start.replica, start.model.seed, start.keyframe)
    for seed in range(6):
        made = random_edits(start.replica.specs, seed)
        replicas.append(edits.apply(replicas[-1], made))
        history.append(EncodedVersion(delta.encode(made, start.replica.specs), replicas[-1]))
    assert [history.rebuilder(version)().checksum for version in range(7)] == [r.checksum for r in replicas]
