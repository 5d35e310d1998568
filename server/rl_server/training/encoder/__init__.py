"""The delta encoder: finds the fewest bytes that make the clients' replica act like the learner.

Start at `encoder.py`. The format of a delta is in `rl_shared.weights`.
Device: passes through the model, K-FAC and the SVDs run on the actor's device. Quantisation is sequential,
and the replica is exact integers, so those stay on the CPU.
Thread: the training thread. Detours for slow clients are encoded on a thread of their own, with their own
copy of the actor.
May import: `algo`, `model`, `stream`. Not Ray.
"""
