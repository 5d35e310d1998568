"""Runs Gymnasium environments for `rl-client play`: one in this process, or a pool of worker processes.

Thread: the one that made the environment. A game with its own loop uses nothing here.
May import: the public API, `acting`, `rl_shared`.
"""
