from rl_server.replay.episodes import StoredEpisodes
from rl_server.replay.store import Record, ReplayStore
from rl_shared.rollouts.fragment import encode
from tests.support.games import DISCRETE, fragment


def test_an_agent_that_waits_for_its_turn_to_be_uploaded_has_not_ended(tmp_path):
    store = ReplayStore(tmp_path, 10**9, 16)
    episodes = StoredEpisodes(store, DISCRETE, 0)

    def upload(episode, start):
        store.append([Record(bytes(16), 4, encode([fragment(4, episode=episode, start=start)], DISCRETE))])

    for start in 0, 4:
        for episode in 1, 2, 3:
            upload(episode, start)
    assert not episodes.find("recent").is_whole
    upload(2, 8)
    assert (episodes.find("recent").is_whole, episodes.find("recent").id[-2:]) == (True, "-1")
