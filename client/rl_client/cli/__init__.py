"""The `rl-client` command: `play`, `bridge` and `doctor`.

Thread: the main thread.
May import: anything in `rl_client` and `rl_shared`.
"""

from rl_client.cli.commands import main

__all__ = ["main"]
