"""What training from the screen costs the link and the server, and how long a late first join takes."""

import argparse
import itertools
import re
import statistics
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import gymnasium
import psutil

from benchmarks import games, results
from rl_client import Client
from rl_client.envs.play import paced, play
from rl_server.cli.processes import Processes
from tests.support.proxy import Proxy, total

_LINK_BPS, _FPS, _BATCH = 256_000, 10, 1536
_MANY_STEPS = 25_000
_HUGE_MODEL = "model.hidden=3400,3400", "train.epochs=2", "train.lr=3e-5", "train.replay=off"
"""11.6 M weights."""


@contextmanager
def _server(*assignments):
    with Processes() as processes:
        processes.start_server("--seed=1", *(f"--set={each}" for each in ("threads=1", *assignments)))
        yield processes


@contextmanager
def _client(processes, env, port, policy="default"):
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with (
        tempfile.TemporaryDirectory() as cache,
        Client(
            f"ws://{processes.token}@127.0.0.1:{port}", policy=policy, cache_dir=cache, **spaces
        ) as client,
    ):
        yield client


def _play(env, client, steps, ready):
    for _ in itertools.islice(play(env, client.episode, ready, 1), steps):
        pass


def _play_until_version(env, client, version):
    for _ in play(env, client.episode, partial(client.wait_for_learner, 1), 1):
        if client.status().version >= version:
            return


def _policy(processes):
    return processes.status()["policies"]["default"]


def _peak_mb(processes):
    status = Path(f"/proc/{processes.children['server'].pid}/status").read_text()
    return round(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1.024 / 1000)


def home_link():
    """Plays one batch and a little more at 10 Hz. Replay is off, so the CPU time is that of fresh batches."""
    env, steps = games.doom_health(), _BATCH + 2 * _FPS
    with _server("train.replay=off") as processes:
        proxy = processes.enter_context(Proxy(processes.port, _LINK_BPS, _LINK_BPS))
        with _client(processes, env, proxy.port) as client:
            server = psutil.Process(processes.children["server"].pid)
            cpu_before = sum(server.cpu_times()[:2])
            _play(env, client, steps, paced(_FPS))
            received, quality = _policy(processes)["steps_received"], client.status().frame_quality
            while not _policy(processes)["version"]:
                time.sleep(0.5)
            cpu_s = sum(server.cpu_times()[:2]) - cpu_before
    return {
        "Upload for each frame, bytes": f"{total(proxy.up) / steps:,.0f}",
        "Quality in use": quality,
        "Play that had reached the server when the game stopped": f"{received / steps:.1%}",
        f"The server's CPU for {steps / _FPS:.0f} s of play, s": f"{cpu_s:.0f}",
    }


def memory(batch_size):
    """The game runs flat out until the replay buffer is full, and then the learner replays for a while.

    One epoch takes as much memory as eight. A second policy's first client comes during an update.
    """
    env = games.doom_health()
    with (
        _server(f"train.batch_size={batch_size}", "train.epochs=1") as processes,
        _client(processes, env, processes.port) as client,
    ):
        _play(env, client, _MANY_STEPS, partial(client.wait_for_learner, 600))
        while not (_policy(processes)["steps_replayed"] and _policy(processes)["state"] == "training"):
            time.sleep(0.5)
        peak_mb, started = _peak_mb(processes), time.monotonic()
        with _client(processes, env, processes.port, "second"):
            join_s = time.monotonic() - started
    return {
        f"The server's peak memory with batches of {batch_size:,}, MB": f"{peak_mb:,}",
        "A second policy's first client joins during an update, s": f"{join_s:.1f}",
    }


def _score(client):
    """Sampled play, as in training."""
    returns = play(gymnasium.make("CartPole-v1"), partial(client.episode, training=False), lambda: True, 1)
    return f"{statistics.fmean(itertools.islice(filter(None, returns), 10)):.0f}"


def late_join():
    """A second server starts from the first one's weights, which no seed gives: the worst case for a join."""
    env = gymnasium.make("CartPole-v1")
    with _server(*_HUGE_MODEL) as first:
        with _client(first, env, first.port) as client:
            _play_until_version(env, client, 8)
        first.children["server"].terminate()
        first.children["server"].wait()
        with _server(*_HUGE_MODEL, f"start_from={first.data_dir}") as second:
            with _client(second, env, second.port) as client:
                _play_until_version(env, client, 1)
                whole_bytes, whole_score = client.status().bytes_received, _score(client)
            proxy, started = second.enter_context(Proxy(second.port, _LINK_BPS)), time.monotonic()
            with _client(second, env, proxy.port) as late:
                join_s, first_score = time.monotonic() - started, _score(late)
                before = _policy(second)["steps_trained"]
                _play(env, late, 3600, paced(60))
                trained, dropped = _policy(second)["steps_trained"] - before, late.status().steps_dropped
    return {
        "The whole download, s": f"{8 * whole_bytes / _LINK_BPS:.0f}",
        "Until the game plays, s": f"{join_s:.0f}",
        "Score of the whole policy; of the preview": f"{whole_score}; {first_score}",
        "In the next minute at 60 Hz, steps trained on; dropped": f"{trained:,}; {dropped}",
    }


_CASES = {
    "home_link": home_link,
    "memory": partial(memory, _BATCH),
    "large_batches": partial(memory, 8096),
    "late_join": late_join,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    for name in parser.parse_args().cases:
        results.table(f"screens-{name}", (name, ""), _CASES[name]().items())


if __name__ == "__main__":
    main()
