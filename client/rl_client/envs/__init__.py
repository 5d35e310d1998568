"""Runs Gymnasium and gym environments for `rl-client play`: one in this process, or many in workers.

Thread: the one that made the environment. A game with its own loop uses nothing here.
May import: the public API, `acting`, `rl_shared`.
"""
