"""What the client costs a game: its calls beside onnxruntime's, and at 60 Hz on a good link and bad ones."""

import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import gymnasium

from benchmarks import results
from rl_client import Client
from rl_client.acting.policy import load_runtime
from rl_server.cli.processes import Processes
from tests.support.proxy import Proxy, total

TICKS, TICK_S = 900, 1 / 60
IMPORT = "import time; t = time.perf_counter(); from rl_client import Client; print(time.perf_counter() - t)"


def time_ticks(label: str, client: Client, env: gymnasium.Env) -> list[object]:
    spent, first_version = [], client.status().version
    episode, (observation, _) = client.episode(), env.reset()
    for _ in range(TICKS):
        time.sleep(TICK_S)
        before = time.perf_counter()
        action = episode.act(observation)
        acted = time.perf_counter()
        observation, reward, terminated, truncated, _ = env.step(action)
        stepped = time.perf_counter()
        episode.reward(reward)
        if terminated or truncated:
            episode.end(observation, truncated=truncated)
        spent.append(1000 * (acted - before + time.perf_counter() - stepped))
        if terminated or truncated:
            episode, (observation, _) = client.episode(), env.reset()
    cuts, versions = statistics.quantiles(spent, n=100), client.status().version - first_version
    return [label, versions, *(f"{each:.2f}" for each in (cuts[49], cuts[98], max(spent)))]


def time_calls(client: Client, env: gymnasium.Env, exported: Path) -> dict[str, str]:
    """Flat out, the best of many rounds. The bare calls are the client's own graph and the exported one."""
    episode, (observation, _), policy = client.episode(), env.reset(), client._session.policy
    feed, frozen = {"observation": observation[None]}, load_runtime(exported.read_bytes())
    with_weights = policy.weights | feed
    calls = {
        "`act` + `reward`": lambda: (episode.act(observation), episode.reward(1.0)),
        "onnxruntime alone, with the weights as inputs": lambda: policy.runtime.run(None, with_weights),
        "onnxruntime alone, with constant weights": lambda: frozen.run(["distribution"], feed),
    }
    rounds = [[timeit.timeit(call, number=1000) for call in calls.values()] for _ in range(20)]
    best = [1e3 * min(each) for each in zip(*rounds, strict=True)]
    figures = {f"{name}, µs": f"{each:.1f}" for name, each in zip(calls, best, strict=True)}
    return figures | {"A step against onnxruntime with constant weights": f"{best[0] / best[-1]:.1f}x"}


def main() -> None:
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9)]
    figures, env = {"Import, s": f"{statistics.median(imports):.2f}"}, gymnasium.make("CartPole-v1")
    with Processes() as processes, tempfile.TemporaryDirectory() as folder:
        processes.start_server("--max-upload=64kbit", "--set=train.batch_size=128")
        proxy, server = processes.enter_context(Proxy(processes.port)), processes.children["server"]
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        link = f"ws://127.0.0.1:{proxy.port}"
        with Client(link, token=processes.token, cache_dir=folder, **spaces) as client:
            figures["First join, bytes"] = f"{total(proxy.down):,}"
            rows = [time_ticks("Training", client, env)]
            proxy.stall()
            rows.append(time_ticks("The link is stalled", client, env))
            proxy.resume()
            server.send_signal(signal.SIGSTOP)
            rows.append(time_ticks("The server is frozen", client, env))
            figures |= time_calls(client, env, next(processes.data_dir.rglob("latest.onnx")))
            server.kill()
            rows.append(time_ticks("The server is dead", client, env))
    results.table("calls", ("CartPole, 256 x 256", ""), figures.items())
    results.table("ticks", ("While", "New versions", "Median, ms", "p99, ms", "Longest, ms"), rows)


if __name__ == "__main__":
    main()
