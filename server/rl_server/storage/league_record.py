"""A league as a checkpoint stores it. The field names are the format. Any thread may read these classes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rating:
    """An estimate of skill, and its standard deviation."""

    mu: float
    sigma: float


@dataclass(frozen=True)
class Member:
    """A past version in the league. Its weights are the checkpoint's array `league.VERSION`."""

    version: int
    steps: int
    checksum: str
    """In hexadecimal."""
    rating: Rating
    games: int = 0
    score: float = 0.5
    """The newest version's recent mean result against it, with 1 for a win and 0 for a loss."""
    recent_games: float = 0.0
    """How many games that is the mean of, with older ones counting for less."""


@dataclass(frozen=True)
class LeagueRecord:
    """The members, oldest first, and the rating of the newest version."""

    members: tuple[Member, ...]
    rating: Rating
    games: int
