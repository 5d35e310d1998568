"""Keeps a policy's play, and decides when and from which of it the learner learns again.

    replay.py     joins the three below
    schedule.py   when to replay, and for how long
    buffer.py     the decoded steps in memory, from which batches are drawn
    store.py      every upload on disk, as it came

The learning itself is `training/algo/replay_update.py`.
May import: `training.interface`, `storage`, `config` and the modules below them.
"""
