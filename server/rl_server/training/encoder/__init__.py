"""The delta encoder: finds the fewest bytes that make the clients' replica act like the learner.

Start at `encoder.py`. The format of a delta is in `rl_shared.weights`.
Thread: the training thread. Detours for slow clients are encoded on a thread of their own, with their own
copy of the actor.
May import: `algo`, `model`, `stream`. Not Ray.
"""
