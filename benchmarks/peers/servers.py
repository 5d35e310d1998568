"""Starts a contender's server, which then lives as long as the `Children` that it is given."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.peers import terms
from benchmarks.peers.children import Children
from rl_server.cli.processes import Processes

_START_S = 120
_SETTINGS = {
    "algo": "ppo",
    "device": "cpu",
    "threads": terms.THREADS,
    "seed": terms.SEED,
    "model.hidden": terms.HIDDEN,
    "train.batch_size": terms.BATCH,
    "train.minibatch_size": terms.MINIBATCH,
    "train.epochs": terms.EPOCHS,
    "train.lr": terms.LR,
    "train.value_lr": terms.LR,
    "train.gamma": terms.GAMMA,
    "train.gae_lambda": terms.GAE_LAMBDA,
    "train.clip": terms.CLIP,
    "train.entropy": terms.ENTROPY,
    "train.grad_clip": terms.GRAD_CLIP,
    "train.fragment_steps": terms.FRAGMENT,
    "train.replay": "off",
}


@dataclass(frozen=True)
class Server:
    port: int
    credentials: dict[str, str]
    steps_trained: Callable[[], int]


def start(client: str, children: Children) -> Server:
    return _start_ours(children) if client == "ours" else _start_peer(client, children)


def _start_ours(children: Children) -> Server:
    processes = children.enter_context(Processes())
    processes.start_server(*(f"--set={key}={value}" for key, value in _SETTINGS.items()))

    def steps_trained() -> int:
        return sum(policy["steps_trained"] for policy in processes.status()["policies"].values())

    return Server(processes.port, {"token": processes.token}, steps_trained)


def _start_peer(client: str, children: Children) -> Server:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    progress, deadline = children.folder / "progress", time.monotonic() + _START_S
    children.start(client, port, progress)
    # Trying the port would not do: RLlink's server takes only one connection.
    while not (progress.exists() and progress.read_text()):
        children.check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"the {client} server did not start within {_START_S} s")
        time.sleep(0.1)
    return Server(port, {}, lambda: int(progress.read_text().split()[-1]))
