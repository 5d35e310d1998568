"""Data-parallel training: several learner processes on Ray share each update, and average their gradients.

Thread: the training thread, which waits for those processes.
May import: `algo`, `rllib`, `model`, `devices.py`, `config`, `status`.
"""
