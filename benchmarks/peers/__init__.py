"""rl-client beside RLlib's own two clients, with the same game, actor and PPO settings.

`game`, `terms`, `ppo` and the three clients' modules run in the contenders' own environments, so they import
nothing else from this repository.
"""
