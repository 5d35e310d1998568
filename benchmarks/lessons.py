"""The game of examples/ledge.py with its lessons, and with none."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import results
from benchmarks.real_time import greedy_score
from examples.ledge import Ledge
from rl_client import ExportedPolicy
from rl_server.cli.processes import Processes

_GAME, _STEPS = "examples.ledge:Ledge", 60_000
_LESSONS = Path(__file__).parents[1] / "examples" / "ledge.toml"


def run(seed, flags):
    """Returns the share of full ledges that the greedy policy crosses, and the lesson that was reached."""

    def start():
        episode = policy.episode()
        return lambda observation, _: episode.act(observation)

    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        processes.start_server(
            f"--seed={seed}", f"--set=stop.steps={_STEPS}", "--set=train.replay=off", *flags
        )
        processes.start_client(_GAME, "--num-envs=16", f"--seed={seed}")
        processes.wait_for_clients()
        status = processes.status()["policies"]["default"]
        (path := Path(folder) / "last.onnx").write_bytes(
            processes.get(f"/api/export?version={status['version']}")
        )
        policy = ExportedPolicy(path)
    score = greedy_score(Ledge, start, 100)
    return f"{score:.0%}", str(status["lesson"]["number"]) if status["lesson"] else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    seeds, rows = parser.parse_args().seeds, []
    for name, flags in ("With lessons", [f"--config={_LESSONS}"]), ("Without", []):
        runs = [run(seed, flags) for seed in seeds]
        rows.append([name, *("; ".join(filter(None, column)) for column in zip(*runs, strict=True))])
    results.table("lessons", (f"Ledge, {_STEPS:,} steps", "Crossed", "Lesson reached"), rows)


if __name__ == "__main__":
    main()
