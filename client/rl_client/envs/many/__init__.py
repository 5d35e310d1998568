"""Plays many agents in one process: vector environments, PettingZoo's, and copies of an environment.

Each kind of game is adapted to the events of `events.py`, and one loop in `play.py` plays them all.
Thread: the one that made the game.
May import: the modules of `envs`, except `pool`.
"""
