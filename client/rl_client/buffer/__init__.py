"""The rollout buffer: steps that the game has played and that have not been uploaded yet.

Threads: the game's threads put steps in, and the network thread takes them out. This is the only state that
both write.
May import: `rl_shared`.
"""
