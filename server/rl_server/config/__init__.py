"""The settings, and how they are read from flags, environment variables and a TOML file.

A new setting is one field in `settings.py`. That gives it its `--set` key, its variable and its file entry.
Thread: read once at the start and frozen, so any thread may use the result.
May import: `rl_shared`.
"""

from rl_server.config.loading import SettingsError, declared, load, variable_for

__all__ = ["SettingsError", "declared", "load", "variable_for"]
