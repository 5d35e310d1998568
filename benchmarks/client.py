"""What the client costs a game: the time of its calls at 60 Hz, on a good link and on bad ones."""

import signal
import statistics
import subprocess
import sys
import tempfile
import time

import gymnasium

from rl_client import Client
from rl_server.demo.processes import Processes
from tests.support.proxy import Proxy, total

TICKS, TICK_S = 900, 1 / 60
IMPORT = "import time; t = time.perf_counter(); from rl_client import Client; print(time.perf_counter() - t)"


def time_ticks(label: str, client: Client, env: gymnasium.Env) -> None:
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
    print(f"| {label} | {versions} | {cuts[49]:.2f} | {cuts[98]:.2f} | {max(spent):.2f} |", flush=True)


def main() -> None:
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9)]
    print(f"Import: {statistics.median(imports):.2f} s (median of 9)")
    env = gymnasium.make("CartPole-v1")
    with Processes() as processes, tempfile.TemporaryDirectory() as cache:
        processes.start_server("--max-upload", "64kbit", "--set", "train.batch_size=128")
        proxy, server = processes.enter_context(Proxy(processes.port)), processes.children["server"]
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        with Client(
            f"ws://127.0.0.1:{proxy.port}", token=processes.token, cache_dir=cache, **spaces
        ) as client:
            print(f"First join: {total(proxy.down):,} B\n")
            print("| While | New versions | Median, ms | p99, ms | Longest, ms |\n|" + " --- |" * 5)
            time_ticks("Training", client, env)
            proxy.stall()
            time_ticks("The link is stalled", client, env)
            proxy.resume()
            server.send_signal(signal.SIGSTOP)
            time_ticks("The server is frozen", client, env)
            server.kill()
            time_ticks("The server is dead", client, env)


if __name__ == "__main__":
    main()
