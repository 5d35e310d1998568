from gymnasium.spaces import Discrete

from rl_client.buffer.outbox import MAX_BYTES, MAX_OUTCOMES, Outbox
from rl_client.buffer.steps import to_columns, version_of
from rl_shared.protocol.messages import Outcome
from rl_shared.spaces.layout import Spaces

SPACES = Spaces(Discrete(99), Discrete(2))


def step(episode=0, position=0, version=0, run=b"run", mask=None, terminated=False):
    decision = (run, version, ()), bytes([position]), b"", mask, bytes(4), -1.0
    return *decision, episode, position, bytes([position + 1]), 0.0, terminated


def position_of(step):
    return step[7]


def test_a_full_outbox_keeps_the_newest_steps_and_counts_the_rest():
    outbox = Outbox()
    outbox.set_filter(b"run", 0)
    outbox.set_step_size(step_bytes=MAX_BYTES // 5)
    for position in range(50):
        outbox.put(step(position=position))
    assert [position_of(kept) for kept in outbox.take(100)] == [45, 46, 47, 48, 49]
    assert outbox.dropped() == {"outbox_full": 45}


def test_steps_that_the_learner_cannot_use_are_dropped_with_their_reason():
    outbox = Outbox()
    outbox.set_filter(b"run", 0)
    for made in (step(version=2), step(version=1), step(version=9, run=b"other"), step(run=None)):
        outbox.put(made)
    outbox.set_filter(b"run", 2)
    outbox.put(step(version=1))
    assert [version_of(kept) for kept in outbox.take(100)] == [2]
    assert outbox.dropped() == {"stale": 3, "no_policy": 1}


def test_fragments_break_at_another_episode_a_new_version_and_a_gap():
    steps = [step(1, 0), step(2, 0), step(1, 1), step(2, 1, terminated=True), step(1, 2, 1), step(1, 4, 1)]
    found = [
        (f.episode, f.start, f.version, f.terminated, *f.observations["f0"][:, 0])
        for f in to_columns(steps, SPACES).split()
    ]
    assert found == [
        (1, 0, 0, False, 0, 1, 2),
        (1, 2, 1, False, 2, 3),
        (1, 4, 1, False, 4, 5),
        (2, 0, 0, True, 0, 1, 2),
    ]


def test_a_step_without_a_mask_allows_everything():
    (fragment,) = to_columns([step(position=0), step(position=1, mask=b"\1\0")], SPACES).split()
    assert fragment.masks.tolist() == [[True, True], [True, False]]


def test_a_slow_link_gets_the_newest_versions_steps_first_and_the_others_keep_their_order():
    outbox = Outbox()
    outbox.set_filter(b"run", 0)
    for position, version in enumerate([0, 0, 0, 1, 1, 1, 1, 1]):
        outbox.put(step(position=position, version=version))
    taken = [[position_of(each) for each in outbox.take(2, newest_first=True)] for _ in range(4)]
    assert taken == [[3, 4], [5, 6], [0, 1], [2, 7]]


def test_every_return_is_uploaded_or_counted():
    outbox = Outbox()
    outbox.set_filter(b"run", 0)
    for total in range(MAX_OUTCOMES + 7):
        outbox.put_outcome(b"other" if total == 8 else b"run", Outcome(total))
    assert outbox.outcomes_dropped == 7
    assert ([each.total for each in outbox.take_outcomes(3)], outbox.outcomes_dropped) == ([7, 9], 8)
    outbox.close()
    assert outbox.outcomes_dropped == MAX_OUTCOMES + 5


def crowded_outbox(agents, ticks):
    outbox = Outbox()
    outbox.set_filter(b"run", 0)
    for position in range(ticks):
        outbox.put_all([step(episode, position) for episode in range(agents)])
    return outbox


def test_small_uploads_of_many_agents_take_whole_stretches_of_some():
    outbox = crowded_outbox(1000, 16)
    uploads = [to_columns(outbox.take(400), SPACES).headers for _ in range(40)]
    assert (len(outbox), outbox.dropped()) == (0, {})
    assert [{(start, steps) for _, start, steps, *_ in each} for each in uploads] == [{(0, 8)}] * 20 + [
        {(8, 8)}
    ] * 20
    assert 0.25 < (uploads[0][:, 0] < 500).mean() < 0.75


def test_agents_that_have_ended_or_rest_drop_out_of_the_count():
    outbox = crowded_outbox(1000, 6)
    for episode in range(1000):
        outbox.put(step(episode))
        outbox.end_episode(episode)
    assert outbox.agents.count == 1000  # Episodes that end together are usually followed by as many.
    outbox.put_all([step(episode) for episode in range(1000)])
    for _ in range(9000):
        outbox.put(step(episode=7))
    assert outbox.agents.count == 1
    for episode in range(1000):
        outbox.put(step(episode))
        outbox.end_episode(episode)
    assert outbox.agents.count <= 2
