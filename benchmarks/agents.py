"""Many agents in one client, against a real server: what each costs, and how soon 16 landers are trained."""

import argparse
import statistics
import tempfile
import time
from collections import deque
from unittest.mock import patch

import gymnasium
import numpy as np

from benchmarks import results
from rl_client import Client, Pace
from rl_client.buffer.steps import to_columns
from rl_server.cli.processes import Processes

_QUICK_LEARNER = "--set=train.epochs=1", "--set=train.minibatch_size=1024"
"""With these, a learner of the default size keeps up on one core."""
_EPISODE_STEPS, _ROUNDS = 200, 5
_LANDER, _GOAL, _ENVS, _MAX_S = "LunarLander-v3", 200, 16, 600


def _join(processes, folder):
    env = gymnasium.make("CartPole-v1")
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    return Client(f"ws://127.0.0.1:{processes.port}", token=processes.token, cache_dir=folder, **spaces)


def _recorded_observations(agents):
    """Returns [steps, agents, 4] from CartPoles that move at random. So the game costs nothing."""
    envs = gymnasium.make_vec("CartPole-v1", agents)
    envs.reset(seed=0)
    return np.array([envs.step(envs.action_space.sample())[0] for _ in range(_EPISODE_STEPS)])


def _cpu_us_per_step(client, play):
    """Of the whole process, until the network thread has sent every step."""
    before, started = client.status().steps_sent, time.process_time()
    play()
    while client.status().steps_queued:
        time.sleep(0.05)
    return 1e6 * (time.process_time() - started) / (client.status().steps_sent - before)


def batch_cost():
    observations = _recorded_observations(256)

    def singly():
        for agent in range(128):
            episode = client.episode()
            for observation in observations[:, agent]:
                client.wait_for_learner()
                episode.act(observation)
                episode.reward(1.0)
            episode.end()

    def in_batches():
        for _ in range(2):
            episodes = [client.episode() for _ in range(256)]
            for batch in observations:
                client.wait_for_learner()
                client.act_batch(episodes, batch)
                for episode in episodes:
                    episode.reward(1.0)
            for episode in episodes:
                episode.end()

    with Processes() as processes, tempfile.TemporaryDirectory() as folder:
        processes.start_server(*_QUICK_LEARNER, "--set=train.batch_size=32768", "--set=train.replay=off")
        with _join(processes, folder) as client:
            rounds = [
                [_cpu_us_per_step(client, each) for each in (singly, in_batches)] for _ in range(_ROUNDS)
            ]
    single, batched = np.median(rounds, axis=0)
    ratios = sorted(first / second for first, second in rounds)
    ratio = f"1/{statistics.median(ratios):.1f} (1/{ratios[0]:.1f} to 1/{ratios[-1]:.1f})"
    headings = "A single `act`, µs", "One of a batch of 256, µs", "Ratio"
    results.table("agents-cost", headings, [(f"{single:.1f}", f"{batched:.2f}", ratio)])


def crowd():
    """1,000 agents at 10 Hz for 30 s. Their episodes end at different times."""
    observations, lengths = _recorded_observations(1000), []

    def counting(*arguments):
        lengths.extend((columns := to_columns(*arguments)).headers[:, 2])
        return columns

    with Processes() as processes, tempfile.TemporaryDirectory() as folder:
        processes.start_server(*_QUICK_LEARNER)
        with patch("rl_client.sync.uploader.to_columns", counting), _join(processes, folder) as client:
            episodes, pace, ticks_ms = [client.episode() for _ in range(1000)], Pace(10), []
            for tick in range(300):
                pace.wait()
                started = time.perf_counter()
                client.act_batch(episodes, observations[tick % _EPISODE_STEPS])
                for episode in episodes:
                    episode.reward(1.0)
                for agent in range(tick % _EPISODE_STEPS, 1000, _EPISODE_STEPS):
                    episodes[agent].end()
                    episodes[agent] = client.episode()
                ticks_ms.append(1000 * (time.perf_counter() - started))
            for episode in episodes:
                episode.end()
        while processes.status()["clients"]:
            time.sleep(0.1)
        status, policy = client.status(), processes.status()["policies"]["default"]
    rows = {
        "Steps that reached the server; dropped": f"{policy['steps_received']:,}; "
        f"{status.steps_dropped + sum(policy['steps_dropped'].values()):,}",
        "Steps in an uploaded fragment: mean": f"{np.mean(lengths):.1f}",
        "Bytes up for each step": f"{status.bytes_sent / status.steps_sent:.1f}",
        "A tick's calls, ms: median; longest": f"{statistics.median(ticks_ms):.1f}; {max(ticks_ms):.1f}",
    }
    results.table("agents-crowd", ("1,000 agents at 10 Hz", ""), rows.items())


def _our_lander(seed):
    with Processes() as processes:
        processes.start_server("--seed", str(seed))
        started = time.monotonic()
        processes.start_client(_LANDER, f"--num-envs={_ENVS}", f"--seed={seed}")
        while True:
            time.sleep(0.5)
            policy = processes.status()["policies"].get("default")
            if policy is None or policy["episodes"] < 100:
                continue
            if policy["return_mean"] >= _GOAL or time.monotonic() - started >= _MAX_S:
                return time.monotonic() - started, policy["steps_received"]


def _sb3_lander(seed, settings):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    returns = deque(maxlen=100)

    def goes_on(variables, _):
        returns.extend(info["episode"]["r"] for info in variables["infos"] if "episode" in info)
        if not any(variables["dones"]):
            return True
        is_solved = len(returns) == 100 and statistics.fmean(returns) >= _GOAL
        return not is_solved and time.monotonic() - started < _MAX_S

    torch.set_num_threads(1)
    started = time.monotonic()
    model = PPO("MlpPolicy", make_vec_env(_LANDER, _ENVS, seed), seed=seed, device="cpu", **settings)
    model.learn(10**9, goes_on)
    return time.monotonic() - started, model.num_timesteps


def lander(seeds):
    """Stable-Baselines3 runs with the Zoo's settings, and with ours in case those suit it better.

    A run that has not reached the goal ends after `_MAX_S`.
    """
    from benchmarks.stable_baselines import LANDER

    ours = {"n_steps": 1536 // _ENVS, "batch_size": 256, "n_epochs": 8, "gamma": 0.995, "gae_lambda": 0.97}
    ours |= {"ent_coef": 0.01, "policy_kwargs": {"net_arch": [256, 256]}}
    contenders = {
        "rl-client": _our_lander,
        "SB3, the Zoo's settings": lambda seed: _sb3_lander(seed, LANDER[1]),
        "SB3, our settings": lambda seed: _sb3_lander(seed, ours),
    }
    runs = {name: [] for name in contenders}
    for seed in seeds:
        for name, run in contenders.items():
            runs[name].append(run(seed))
            print(name, seed, runs[name][-1], flush=True)
    rows = [
        (name, *("; ".join(f"{each:,.0f}" for each in column) for column in zip(*own, strict=True)))
        for name, own in runs.items()
    ]
    results.table("agents-lander", ("LunarLander, 16 environments", "Seconds", "Steps"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = {"cost": batch_cost, "crowd": crowd, "lander": lambda: lander(options.seeds)}
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    for name in options.cases:
        cases[name]()


if __name__ == "__main__":
    main()
