"""Runs the demo and prints its progress."""

import time

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from rl_server.cli.processes import Processes
from rl_server.config.settings import Settings
from rl_server.status import Policy, Status
from rl_shared.errors import Error

_GAME = "CartPole-v1"
_SOLVED_RETURN = 475
"""Gymnasium's threshold."""
_EVALUATE_EVERY, _EVALUATIONS = 4, 10
_CLIENTS = 2
_UPLINK_KBIT = 64
_MAX_STEPS = 300_000


def show_demo(settings: Settings) -> None:
    """Trains CartPole with a server and clients in child processes, until it is solved."""
    console, started = Console(highlight=False, markup=False, soft_wrap=True), time.monotonic()
    console.print(
        f"Starting a {settings.algo.upper()} server with its upload capped at {_UPLINK_KBIT} kbit/s..."
    )
    with Processes() as processes:
        seed = () if settings.seed is None else ("--seed", str(settings.seed))
        processes.start_server("--algo", settings.algo, "--max-upload", f"{_UPLINK_KBIT}kbit", *seed)
        console.print(
            f"Starting {_CLIENTS} clients that play {_GAME}, and evaluate one episode in {_EVALUATE_EVERY}. "
            f"Solved is a mean return of {_SOLVED_RETURN} in {_EVALUATIONS} evaluations."
        )
        for _ in range(_CLIENTS):
            processes.start_client(_GAME, "--evaluate-every", str(_EVALUATE_EVERY))
        status = _watch(processes, console)
    console.print(_summary(status, time.monotonic() - started))


def _watch(processes: Processes, console: Console) -> Status:
    """Prints the progress until the game is solved, and returns the last status."""
    shown_version = 0
    with Live(console=console, auto_refresh=False, transient=not console.is_terminal) as live:
        while True:
            time.sleep(0.25)
            status = Status.model_validate(processes.status())
            policy = status.policies.get("default")
            if policy is None or policy.version == shown_version or policy.evaluation_episodes < _EVALUATIONS:
                continue
            shown_version = policy.version
            if console.is_terminal:
                live.update(_panel(policy), refresh=True)
            else:
                console.print(policy.summary())
            if (policy.evaluation_return_mean or 0) >= _SOLVED_RETURN:
                return status
            if policy.steps_trained > _MAX_STEPS:
                raise Error(f"{_GAME} is not solved after {_MAX_STEPS:,} steps: {policy.summary()}")


def _panel(policy: Policy) -> Table:
    whole, update, return_mean = policy.weights_bytes, policy.update_bytes, policy.evaluation_return_mean
    assert update is not None
    assert return_mean is not None
    table = Table.grid(padding=(0, 2))
    table.add_row("Evaluation", f"{return_mean:.0f}", ProgressBar(_SOLVED_RETURN, return_mean, 30))
    table.add_row("Version", str(policy.version), f"after {policy.steps_trained:,} steps")
    table.add_row("Lag", f"{policy.lag_mean or 0:.1f}", "versions between playing and training")
    table.add_row("Update", f"{update:,} B", f"{whole / update:.0f}x less than whole weights, {whole:,} B")
    return table


def _summary(status: Status, elapsed_s: float) -> str:
    policy = status.policies["default"]
    updates, whole, mean = policy.version, policy.weights_bytes, policy.update_bytes_mean
    assert mean is not None
    sent = sum(client.bytes_sent for client in status.clients)
    baseline_bytes = updates * whole * _CLIENTS
    return (
        f"\nSolved in {elapsed_s:.0f} s: mean return {policy.evaluation_return_mean:.0f} "
        f"after {policy.steps_trained:,} steps and {updates} updates.\n"
        f"An update averaged {mean:,.0f} bytes; whole weights are {whole:,} ({whole / mean:.0f}x).\n"
        f"The server sent {sent / 1000:,.0f} kB in all. "
        f"Whole weights would have been {baseline_bytes / 1e6:,.1f} MB, "
        f"or {8 * baseline_bytes / (1000 * _UPLINK_KBIT) / 60:.0f} minutes of this link."
    )
