"""Train a game's agent against a remote learner. The game never waits.

with Client(link, observation_space=..., action_space=...) as client:
    episode = client.episode()
    action = episode.act(observation)
    episode.reward(1.0)
    episode.end(last_observation)

The names that this file exports are the public API. The folders are internal:

    cli/      the `rl-client` command
    bridge/   serves games in other languages for that command
    envs/     runs Gymnasium environments for that command
    sync/     the network thread: weights in, steps out
    buffer/   the steps that wait between the game and the network thread
    acting/   the game's thread: from observation to action
"""

from rl_client.classic import PolicyClient
from rl_client.client import Client, Status
from rl_client.episode import Episode
from rl_client.errors import ClosedError, InstallationError, UnreachableError
from rl_client.exported import ExportedPolicy
from rl_client.external_env import ExternalEnv
from rl_client.pace import Pace
from rl_client.shrink import Shrink
from rl_shared.errors import Error, InputError, ProtocolError, RefusedError

__all__ = [
    "Client",
    "ClosedError",
    "Episode",
    "Error",
    "ExportedPolicy",
    "ExternalEnv",
    "InputError",
    "InstallationError",
    "Pace",
    "PolicyClient",
    "ProtocolError",
    "RefusedError",
    "Shrink",
    "Status",
    "UnreachableError",
]
