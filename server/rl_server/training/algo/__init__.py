"""The learning algorithm. `update.py` is one PPO or APPO update, from top to bottom.

A new loss is a module beside `imitation.py`, and one line in the minibatch loop of `update.py`.
Thread: the training thread.
May import: `rllib`, `model`, `config`.
"""
