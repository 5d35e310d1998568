"""What self-play learns: connect four, and a game whose strategies beat each other in a cycle."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

from benchmarks import results
from rl_client import ExportedPolicy
from rl_server.cli.processes import Processes

_ROWS, _COLUMNS, _GAMES = 6, 7, 1000
_LINES = np.array(
    [
        [(row + i * down) * _COLUMNS + column + i * across for i in range(4)]
        for row in range(_ROWS)
        for column in range(_COLUMNS)
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1))
        if row + 3 * down < _ROWS and 0 <= column + 3 * across < _COLUMNS
    ]
)
_THROWS, _CYCLE_STEPS = 5, 200_000
_PAYOFFS = np.array([np.roll([0, 1, 1, -1, -1], throw) for throw in range(_THROWS)])
"""Each throw beats the next two, and loses to the two before. Only an even mix cannot be exploited."""


def connect_four():
    from pettingzoo.classic.connect_four import connect_four

    return connect_four.raw_env()


def _any_move(observation, rng):
    return rng.choice(np.flatnonzero(observation["action_mask"]))


def _win_or_block(observation, rng):
    """Takes a win, or else blocks the opponent's, or else moves at random."""
    planes = observation["observation"]
    free_rows = (planes.sum(axis=2) == 0).sum(axis=0)
    for plane in range(2):
        for column in np.flatnonzero(observation["action_mask"]):
            stones = planes[..., plane].flatten()
            stones[(free_rows[column] - 1) * _COLUMNS + column] = 1
            if stones[_LINES].all(axis=1).any():
                return column
    return _any_move(observation, rng)


def _share_won(policy, rival):
    """The greedy policy moves first in half of the games. A draw is no win."""
    game, rng, won = connect_four(), random.Random(0), 0
    for number in range(_GAMES):
        game.reset()
        ours, episode = game.agents[number % 2], policy.episode()
        for agent in game.agent_iter():
            observation, reward, over, _, _ = game.last()
            won += agent == ours and reward > 0
            game.step(
                None if over else episode.act(observation) if agent == ours else rival(observation, rng)
            )
    return won / _GAMES


def _export(processes, folder, query):
    (path := Path(folder) / f"{time.monotonic_ns()}.onnx").write_bytes(processes.get(f"/api/export?{query}"))
    return ExportedPolicy(path, seed=0)


def board_game(options):
    """The exports are scored afterwards, so that self-play has the machine to itself."""
    exports = []
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        processes.start_server(f"--seed={options.seeds[0]}", *(f"--set={x}" for x in options.assignments))
        processes.start_client("benchmarks.self_play:connect_four", "--self-play", "--num-envs=64")
        started = time.monotonic()
        for minutes in options.minutes:
            time.sleep(max(started + 60 * minutes - time.monotonic(), 0))
            policy = processes.status()["policies"]["default"]
            exports.append((minutes, policy, [_export(processes, folder, x) for x in ("best=true", "")]))
    rows = [
        [
            minutes,
            f"{policy['steps_trained']:,}",
            *(f"{_share_won(each, rival):.1%}" for each in both for rival in (_any_move, _win_or_block)),
            f"{policy['update_bytes_mean']:,.0f}",
        ]
        for minutes, policy, both in exports
    ]
    wins = (
        f"{whose} against {rival}"
        for whose in ("best.onnx", "Newest")
        for rival in ("random", "win or block")
    )
    results.table("self_play-connect-four", ("Minutes", "Steps", *wins, "Bytes per delta"), rows)


class Throws:
    """Rock, paper, scissors with five throws, as a parallel PettingZoo game."""

    possible_agents = "left", "right"

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(_THROWS)

    def reset(self, seed=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {}

    def step(self, actions):
        payoff, self.agents = _PAYOFFS[actions["left"], actions["right"]], []
        return {}, {"left": payoff, "right": -payoff}, dict.fromkeys(actions, True), {}, {}

    def close(self):
        pass


def _exploitability(policy):
    """What the best reply wins in each game: 0 against an even mix, and 1 against a single throw."""
    episodes = [policy.episode(explore=True) for _ in range(20_000)]
    throws = policy.act_batch(episodes, np.ones((len(episodes), 1), np.float32))
    return (_PAYOFFS @ np.bincount(throws, minlength=_THROWS)).max() / len(episodes)


def _cycle_run(seed, assignments):
    """Returns the mean over every fourth version of the run's last quarter, and the last version's own."""
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        settings = f"stop.steps={_CYCLE_STEPS}", "train.replay=off", *assignments
        processes.start_server(f"--seed={seed}", *(f"--set={each}" for each in settings))
        processes.start_client("benchmarks.self_play:Throws", "--self-play", "--num-envs=64")
        processes.wait_for_clients()
        last = processes.status()["policies"]["default"]["version"]
        late = [_export(processes, folder, f"version={each}") for each in range(last, 3 * last // 4, -4)]
    values = list(map(_exploitability, late))
    return statistics.fmean(values), values[0]


def cycle(options):
    rows = []
    for name, own in ("The league", []), ("Only the newest version", ["league.newest_share=1"]):
        runs = [_cycle_run(seed, [*options.assignments, *own]) for seed in options.seeds]
        rows.append([name, *("; ".join(f"{each:.2f}" for each in x) for x in zip(*runs, strict=True))])
    results.table("self_play-cycle", ("Opponents", "Exploitability: last quarter", "Last version"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = {"connect-four": board_game, "cycle": cycle}
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--minutes", nargs="+", type=float, default=[5, 10, 20, 30])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="assignments")
    options = parser.parse_args()
    for name in options.cases:
        cases[name](options)


if __name__ == "__main__":
    main()
