"""The learning algorithm. `update.py` is one PPO or APPO update, from top to bottom.

`replay_update.py` is one round of learning from stored play.

A new loss is a module beside `imitation.py`. `update.py` sets it up, adds it in the minibatch loop and
reports it. If it needs data besides the rollout, `parallel/worker.py` must carry that to other processes.
Thread: the training thread.
May import: `rllib`, `model`, `config`.
"""
