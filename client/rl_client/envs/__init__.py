"""Runs environments for `rl-client play`: one, many in this process (`many`), or many in workers (`pool`).

Thread: the one that made the environment. A game with its own loop uses nothing here.
May import: the public API, `acting`, `rl_shared`.
"""
