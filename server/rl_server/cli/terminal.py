"""On a terminal, `serve` keeps a live table of its policies below the log."""

import asyncio
import logging
from collections.abc import Callable

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rl_server import logs
from rl_server.status import Status

_REFRESH_S = 0.5
_MAX_TROUBLES = 3


async def show_live(status: Callable[[], Status]) -> None:
    """Redraws the table, in place of the progress log, until the task is cancelled."""
    progress = logging.getLogger(logs.PROGRESS)
    with Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as live:
        progress.disabled = True
        try:
            while True:
                await asyncio.to_thread(live.update, _view(status()), refresh=True)
                await asyncio.sleep(_REFRESH_S)
        finally:
            progress.disabled = False


def _view(status: Status) -> Group:
    table = Table.grid(padding=(0, 2))
    for name, policy in status.policies.items():
        clients = sum(each.policy == name for each in status.clients)
        table.add_row(Text(name, "bold"), Text(policy.summary()))
        table.add_row("", Text(f"Clients: {clients}. {policy.explanation}", "dim"))
        lines = [
            f"{each.name!r}: {each.trouble.explanation}"
            for each in status.clients
            if each.policy == name and each.trouble
        ]
        lines += [
            f"{each.name!r}: {each.explanation}" for each in status.lost_clients[::-1] if each.policy == name
        ]
        for line in [line for line in lines if line not in policy.explanation][:_MAX_TROUBLES]:
            table.add_row("", Text(line, "yellow"))
    return Group("", table if status.policies else Text("Waiting for the first game.", "dim"))
