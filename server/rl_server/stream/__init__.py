"""The weight stream as clients get it: the recent deltas and keyframes, and how large the next delta may be.

The deltas are made in `training/encoder`.
Thread: the event loop.
May import: `rl_shared`.
"""
