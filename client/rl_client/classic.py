"""RLlib's classic `PolicyClient`, for the bots that were written on it. docs/migrating.md is the guide."""

import inspect
import logging
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from rl_client.acting import inputs
from rl_client.client import Client, Status
from rl_client.multi_agent import AgentClient, MultiAgentEpisode
from rl_shared.errors import InputError

_log = logging.getLogger(__name__)

_REMEMBERED_IDS = 100_000


class PolicyClient:
    """No call waits for the network, except the constructor.

    `session` is accepted and not used. The keyword-only arguments are additions: `policies` and
    `policy_mapping_fn` stand for the settings of those names on RLlib's server, and `options` go to `Client`.
    """

    def __init__(
        self,
        address: str,
        inference_mode: str = "local",
        update_interval: float | None = 10.0,
        session: object = None,
        *,
        policies: Iterable[str] | Mapping[str, Any] | None = None,
        policy_mapping_fn: Callable[..., str] | None = None,
        **options: Any,
    ) -> None:
        if inference_mode not in ("local", "remote"):
            raise InputError(f"inference_mode is {inference_mode!r}, but must be 'local' or 'remote'")
        if inference_mode == "remote":
            _log.warning('inference_mode="remote" runs locally here, so no action waits for the network.')
        if policies is None:
            policies = options.pop("policy", "default")
        elif "policy" in options:
            raise InputError("pass policy or policies, but not both")
        if not isinstance(policies, Mapping):
            policies = dict.fromkeys([policies] if isinstance(policies, str) else policies)
        if not policies or (len(policies) > 1 and policy_mapping_fn is None):
            raise InputError("name one policy, or several with a policy_mapping_fn from agent to policy")
        self.address, self.update_interval = address, update_interval
        spaces = {name: _spaces(name, spec) for name, spec in policies.items()}
        self._mapping = None if policy_mapping_fn is None else _of_agent_alone(policy_mapping_fn)
        self._matches: dict[Hashable, MultiAgentEpisode] = {}
        self._used: OrderedDict[Hashable, None] = OrderedDict()
        self._starting = threading.Lock()
        self._players: dict[str, AgentClient] = {}
        # The classic client has no close(), so what is queued must also leave when the program just ends.
        self._finalizer = weakref.finalize(self, _close_all, self._players)
        # RLlib's remote mode always acted with the server's own weights.
        holds = inference_mode == "local" and not update_interval
        try:
            for name, given in spaces.items():
                self._players[name] = AgentClient(address, holds=holds, policy=name, **options | given)
        except BaseException:
            self.close()
            raise

    def start_episode(self, episode_id: str | None = None, training_enabled: bool = True) -> str:
        episode_id = uuid.uuid4().hex if episode_id is None else episode_id
        with self._starting:
            if episode_id in self._used or episode_id in self._matches:
                raise InputError(f"the episode id {episode_id!r} has been used; each episode needs its own")
            self._used[episode_id] = None
            if len(self._used) > _REMEMBERED_IDS:
                self._used.popitem(last=False)
            self._matches[episode_id] = MultiAgentEpisode(
                self._players, self._mapping, training=bool(training_enabled)
            )
        return episode_id

    def get_action(self, episode_id: str | list[str] | tuple[str, ...], observation: Any) -> Any:
        """With a list of ids, `observation` and the result are dicts by id."""
        if not isinstance(episode_id, list | tuple):
            return self._match(episode_id).act(observation)
        matches = {each: self._match(each) for each in episode_id}
        for each, match in matches.items():
            if not (isinstance(observation, Mapping) and each in observation):
                raise InputError(f"with a list of ids, observation must be a dict with the key {each!r}")
            match.check(observation[each])
        return {each: match.act(observation[each]) for each, match in matches.items()}

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """Records a demonstration."""
        self._match(episode_id).record(observation, action)

    def log_returns(
        self,
        episode_id: str,
        reward: Any,
        info: object = None,
        multiagent_done_dict: Mapping[Any, bool] | None = None,
    ) -> None:
        """Adds to the last action's reward. `info` stays on this machine."""
        match = self._match(episode_id)
        if multiagent_done_dict is not None and not isinstance(multiagent_done_dict, Mapping):
            raise InputError("multiagent_done_dict must be a dict from agent to True or False")
        if isinstance(reward, Mapping):
            amounts = {agent: inputs.number(f"reward[{agent!r}]", each) for agent, each in reward.items()}
            match.reward_agents(amounts, multiagent_done_dict or {})
        elif multiagent_done_dict is not None:
            raise InputError("with a multiagent_done_dict, reward must be a dict by agent")
        else:
            match.reward(inputs.number("reward", reward))

    def end_episode(self, episode_id: str, observation: Any) -> None:
        """Always a termination, so nothing is learned from `observation`."""
        self._match(episode_id).end()
        del self._matches[episode_id]

    def update_policy_weights(self) -> None:
        """Takes up the newest weights that have arrived."""
        for player in self._players.values():
            player.update()

    def status(self, policy: str | None = None) -> Status:
        """An addition. Without a name, of the first policy."""
        if policy is not None and policy not in self._players:
            raise InputError(f"{policy!r} is not one of the policies {list(self._players)}")
        return self._players[next(iter(self._players)) if policy is None else policy].status()

    def close(self) -> None:
        """An addition. It also happens when this object is dropped, and when the program ends."""
        self._finalizer()

    def _match(self, episode_id: Any) -> MultiAgentEpisode:
        if not (isinstance(episode_id, Hashable) and episode_id in self._matches):
            ended = isinstance(episode_id, Hashable) and episode_id in self._used
            raise InputError(f"episode {episode_id!r} {'has ended' if ended else 'was never started'}")
        return self._matches[episode_id]


def _spaces(name: str, spec: object) -> dict[str, object]:
    match spec:
        case None:
            return {}
        case (observation, action) | (_, observation, action, _):
            return {"observation_space": observation, "action_space": action}
    raise InputError(f"policies[{name!r}] must be None or (observation_space, action_space)")


def _of_agent_alone(mapping: Callable[..., str]) -> Callable[[Any], str]:
    """RLlib also passed its episode and worker, which are None here."""
    required = [
        each
        for each in inspect.signature(mapping).parameters.values()
        if each.default is each.empty and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return lambda agent: mapping(agent, *[None] * (len(required) - 1))


def _close_all(clients: Mapping[str, Client]) -> None:
    for client in clients.values():
        client.close()
