"""Rollouts: the steps that games have played, cut into fragments and compressed for upload.

May import: `spaces`, `weights`.
"""
