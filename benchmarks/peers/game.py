"""The client's process: one game loop for every contender, which times each call into the client.

A client's module has a `Player`, which has joined and holds weights once it is built. Its `version()` is the
number of the server's updates that those weights have had.
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import gymnasium

from benchmarks.peers import terms


def play(player, env: gymnasium.Env, seconds: float, paced: bool) -> dict:
    """Times are `time.monotonic()`, which Linux shares between processes."""
    longest_s = 0.0

    def timed(call, *arguments):
        nonlocal longest_s
        before = time.monotonic()
        result = call(*arguments)
        longest_s = max(longest_s, time.monotonic() - before)
        return result

    steps, versions, over = [], {}, True
    started = due = time.monotonic()
    while time.monotonic() < started + seconds:
        if over:
            observation, _ = env.reset()
            timed(player.begin, observation)
        observation, reward, terminated, truncated, _ = env.step(timed(player.act, observation))
        timed(player.record, observation, reward, terminated, truncated)
        over = terminated or truncated
        if paced:
            now = time.monotonic()
            steps.append(now)
            versions.setdefault(player.version(), now)
            # As in a real game, frames that were missed are not made up for.
            due = max(due + 1 / terms.FPS, now)
            time.sleep(due - now)
    version = max(versions, default=0)
    return {
        "started": started,
        "steps": steps,
        "version": version,
        "version_at": versions.get(version),
        "longest_s": longest_s,
        "peak_bytes": _peak_bytes(),
    }


def _peak_bytes() -> int:
    # getrusage would include the parent's memory, from before the exec.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(client: str, options: str, seconds: str, pace: str, result: str) -> None:
    env, paced = gymnasium.make(terms.GAME), pace == "paced"
    env.reset(seed=terms.SEED)
    player = importlib.import_module(f"benchmarks.peers.{client}").Player(env, paced, **json.loads(options))
    Path(result).write_text(json.dumps(play(player, env, float(seconds), paced)))


if __name__ == "__main__":
    main(*sys.argv[1:])
