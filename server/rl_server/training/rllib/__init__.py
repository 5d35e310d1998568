"""The adapter to RLlib, whose learners supply the PPO and APPO losses and the target network.

Their API is alpha. tests/server/training/rllib pins each behaviour that is worked around here.
Thread: the training thread.
May import: `model`, `config`.
"""
