"""Small games whose best play is known. Each is `game(episode, rng)`, and has its `spaces`."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from rl_shared.spaces.layout import Spaces


def with_spaces(observation, action):
    def attach(game):
        game.spaces = Spaces(observation, action)
        return game

    return attach


def guessing(reward=1, scale=1):
    """Name the number shown. Chance scores a third of `reward`."""

    @with_spaces(Box(0, 10 * scale, (3,)), Discrete(3))
    def game(episode, rng):
        answer = rng.integers(3)
        episode.reward(reward * (episode.act(scale * (np.eye(3)[answer] + 5)) == answer))
        episode.end()

    return game


@with_spaces(Discrete(4), Discrete(2))
def recall(episode, rng):
    """A cue, three blank steps, and then the question. Without memory nothing beats 0.5."""
    cue = rng.integers(2)
    for shown in (cue, 2, 2, 2):
        episode.act(shown)
    episode.reward(episode.act(3) == cue)
    episode.end()


def spotting(shape, channels_last):
    """Name the quarter of a noisy picture that holds a red spot, and not the one with the green."""
    height, width = shape

    @with_spaces(Box(0, 255, (*shape, 3) if channels_last else (3, *shape), np.uint8), Discrete(4))
    def game(episode, rng):
        picture, quarters = rng.integers(60, size=(*shape, 3)), rng.integers(4, size=2)
        for colour, quarter in enumerate(quarters):
            y, x = np.array(divmod(quarter, 2)) * (height // 2, width // 2) + rng.integers(
                (height // 2 - 2, width // 2 - 2)
            )
            picture[y : y + 3, x : x + 3, colour] = 255
        episode.reward(episode.act(picture if channels_last else picture.transpose(2, 0, 1)) == quarters[0])
        episode.end()

    return game


@with_spaces(Dict(noise=Box(0, 1), action_mask=Box(0, 1, (9,), np.int8)), MultiDiscrete([4, 5]))
def highest_legal(episode, rng):
    """Each branch pays 0.5 for its highest legal choice. An illegal one ends the test."""
    masks = [rng.integers(2, size=n) | np.eye(n, dtype=int)[rng.integers(n)] for n in (4, 5)]
    action = episode.act({"noise": rng.random(), "action_mask": np.concatenate(masks)})
    for choice, mask in zip(action, masks, strict=True):
        assert mask[choice]
        episode.reward(0.5 * (choice == mask.nonzero()[0][-1]))
    episode.end()


def cashing_out(truncated):
    """Cashing out pays 3 and ends the game. Working pays 1, and would go on but for a limit of 2 steps.

    Working is worth 1 / (1 - gamma), unless the limit is taken for the end: then at most 2, or 1 + 3 gamma.
    """

    @with_spaces(Discrete(1), Discrete(2))
    def game(episode, _):
        for _ in range(2):
            if episode.act(0):
                episode.reward(3)
                return episode.end()
            episode.reward(1)
        return episode.end(0, truncated=truncated)

    return game


@with_spaces(
    Dict(b=Discrete(5, start=10), a=Box(-1, 1)), Dict([("say", Discrete(5, start=-2)), ("aim", Box(0, 100))])
)
def mixed(episode, rng):
    """Each key of the action must follow its own key of the observation."""
    b, a = rng.integers(5), rng.uniform(-1, 1)
    action = episode.act({"a": a, "b": 10 + b})
    episode.reward(0.5 * (action["say"] == b - 2) + 0.5 * (1 - abs(action["aim"][0] - (50 + 40 * a)) / 50))
    episode.end()
