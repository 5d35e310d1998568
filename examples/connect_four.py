"""Connect four against a random opponent. The board is read as an image, and the mask is PettingZoo's own.

pip install pettingzoo pygame
python examples/connect_four.py LINK
"""

import random
import sys

from pettingzoo.classic.connect_four import connect_four

from rl_client import Client

GOAL = 0.9


def play(game, episode):
    """One game, on either side. True for a win."""
    game.reset()
    ours = random.choice(game.agents)
    for agent in game.agent_iter():
        observation, reward, over, _, _ = game.last()
        if agent == ours:
            episode.reward(reward)
        if over:
            game.step(None)
        elif agent == ours:
            game.step(episode.act(observation))
        else:
            game.step(random.choice(observation["action_mask"].nonzero()[0]))
    episode.end(metrics={"won": episode.total_reward > 0})
    return episode.total_reward > 0


game = connect_four.raw_env()
spaces = {
    "observation_space": game.observation_space("player_0"),
    "action_space": game.action_space("player_0"),
}
with Client(sys.argv[1], policy="connect four", **spaces) as client:
    wins = 0
    while wins < GOAL and not client.status().finished:
        for _ in range(600):
            client.wait_for_learner()
            play(game, client.episode())
        # Episodes that start together evaluate one version, however long they take.
        version, evaluations = client.status().version, [client.episode(explore=False) for _ in range(400)]
        wins = sum(play(game, episode) for episode in evaluations) / len(evaluations)
        print(f"version {version} wins {wins:.1%} of {len(evaluations)} games", flush=True)
