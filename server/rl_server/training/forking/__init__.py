"""Carries what one policy has learned over to a fork, whose spaces may differ.

`axes` says what each index of a tensor stands for, and `transfer` copies the weights that mean the same.
Thread: the training thread, while it builds the fork.
May import: `rllib`, `model`, `rl_shared`.
"""
