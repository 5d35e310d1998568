"""Train a game's agent against a remote learner. The game never waits.

with Client(link, observation_space=..., action_space=...) as client:
    episode = client.episode()
    action = episode.act(observation)
    episode.reward(1.0)
    episode.end(last_observation)
"""

from rl_client.classic import PolicyClient
from rl_client.client import Client, Status
from rl_client.episode import Episode
from rl_client.errors import ClosedError, UnreachableError
from rl_client.exported import ExportedPolicy
from rl_client.shrink import Shrink
from rl_shared.errors import Error, InputError, ProtocolError, RefusedError

__all__ = [
    "Client",
    "ClosedError",
    "Episode",
    "Error",
    "ExportedPolicy",
    "InputError",
    "PolicyClient",
    "ProtocolError",
    "RefusedError",
    "Shrink",
    "Status",
    "UnreachableError",
]
