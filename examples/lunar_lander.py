"""LunarLander with evaluations and named numbers. Afterwards: rl-server export --policy lander --best

pip install Box2D pygame
python examples/lunar_lander.py LINK
"""

import statistics
import sys

import gymnasium

from rl_client import Client

GOAL = 200


def fly(env, episode, pause):
    (observation, _), burns = env.reset(), 0
    while True:
        pause()
        action = episode.act(observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        episode.reward(reward)
        burns += action != 0
        if terminated or truncated:
            episode.end(observation, truncated=truncated, metrics={"burns": burns, "crashed": reward == -100})
            return episode.total_reward


env = gymnasium.make("LunarLander-v3")
with Client(
    sys.argv[1], policy="lander", observation_space=env.observation_space, action_space=env.action_space
) as client:
    score = 0
    while score < GOAL and not client.status().finished:
        for _ in range(30):
            fly(env, client.episode(), pause=client.wait_for_learner)
        version, evaluations = client.status().version, [client.episode(explore=False) for _ in range(10)]
        score = statistics.fmean(fly(env, episode, pause=lambda: None) for episode in evaluations)
        print(f"version {version} scores {score:.0f} over {len(evaluations)} flights", flush=True)
