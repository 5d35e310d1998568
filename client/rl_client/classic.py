"""A replacement for RLlib's classic `PolicyClient`, for bots written against it. See docs/migrating.md."""

import atexit
import inspect
import logging
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from rl_client.client import Client, Status
from rl_client.external_env import ExternalEnv, SpacesOnlyEnv
from rl_client.multi_agent import AgentClient, MultiAgentEpisode
from rl_client.pace import Pace
from rl_shared.errors import InputError

_log = logging.getLogger(__name__)

_MAX_USED_IDS = 100_000


class PolicyClient:
    """A client with the interface of RLlib's classic `PolicyClient`. New code should use `Client`.

    Actions are computed locally, so only the constructor and `close` wait for the network. Any thread may use
    it, but each episode must be used from one thread at a time.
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
        env: Any = None,
        **options: Any,
    ) -> None:
        """Connects to the server, and returns once every policy is ready to act.

        - `address`: the join link that the server printed.
        - `inference_mode`: "local" or "remote". Both run locally, and "remote" logs a warning.
        - `update_interval`: with any number but 0, each new version is used as it arrives. With None or 0 in
          local mode, the weights change only at `update_policy_weights()`.
        - `session`: accepted for compatibility, and not used.

        RLlib's client lacks the keyword-only arguments. The first three replace settings of its server.

        - `policies`: the policies' names, or a dict from each name to None or
          `(observation_space, action_space)`.
        - `policy_mapping_fn`: returns the policy's name for an agent id. It is required for several policies.
        - `env`: the game, if the bot reaches it as `client.env`. Its spaces are the default.
        - `options`: further arguments for `Client`, such as `max_upload` or `invalid`.
        """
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
        if isinstance(env, type):
            raise InputError(f"env is the class {env.__name__}, but must be an instance of it")
        self.address, self.update_interval, self.session = address, update_interval, session
        self.local = inference_mode == "local"
        self._env: Any = None
        options = {key: getattr(env, key, None) for key in ("observation_space", "action_space")} | options
        spaces = {name: _spaces(name, spec) for name, spec in policies.items()}
        self._mapping = None if policy_mapping_fn is None else _with_agent_only(policy_mapping_fn)
        self._episodes: dict[Hashable, MultiAgentEpisode] = {}
        self._used_ids: OrderedDict[Hashable, None] = OrderedDict()
        self._start_lock = threading.Lock()
        self._clients: dict[str, AgentClient] = {}
        # RLlib's client has no close(), so queued steps must also be uploaded when the program exits.
        # The latest exit handler runs first, so this one completes the episodes before the network stops.
        self._finalizer = weakref.finalize(self, _close_all, self._clients)
        atexit.register(self._finalizer)
        # RLlib's remote mode always acts with the newest weights, so it ignores update_interval.
        manual_updates = self.local and not update_interval
        try:
            for name, given in spaces.items():
                self._clients[name] = AgentClient(
                    address, manual_updates=manual_updates, policy=name, **options | given
                )
        except BaseException:
            self.close()
            raise
        if env is not None:
            self.env = env

    @property
    def env(self) -> Any:
        """The game that was passed as `env`, or else an `ExternalEnv` with the first policy's spaces."""
        if self._env is None:
            first = next(iter(self._clients.values()))
            self.env = SpacesOnlyEnv(first.action_space, first.observation_space)
        return self._env

    @env.setter
    def env(self, env: Any) -> None:
        self._env = env
        if isinstance(env, ExternalEnv):
            env._policy_client = self

    def start_episode(self, episode_id: str | None = None, training_enabled: bool = True) -> str:
        """Starts an episode and returns its id. The id must be new, and is generated if none is given.

        `training_enabled=False` makes the episode an evaluation, which reports only its return.
        """
        next(iter(self._clients.values()))._require_own_process()
        episode_id = uuid.uuid4().hex if episode_id is None else episode_id
        with self._start_lock:
            if episode_id in self._used_ids or episode_id in self._episodes:
                raise InputError(f"the episode id {episode_id!r} has been used; each episode needs its own")
            self._used_ids[episode_id] = None
            if len(self._used_ids) > _MAX_USED_IDS:
                self._used_ids.popitem(last=False)
            self._episodes[episode_id] = MultiAgentEpisode(
                self._clients, self._mapping, training=bool(training_enabled)
            )
        return episode_id

    def get_action(self, episode_id: str | list[str] | tuple[str, ...], observation: Any) -> Any:
        """Returns the policy's action for an observation.

        In a multi-agent episode, the observation and the action are dicts by agent. If `episode_id` is a list
        of ids, `observation` and the result are dicts by episode id.
        """
        if not isinstance(episode_id, list | tuple):
            return self._episode(episode_id).act(observation)
        episodes = {each: self._episode(each) for each in episode_id}
        for each, episode in episodes.items():
            if not (isinstance(observation, Mapping) and each in observation):
                raise InputError(f"with a list of ids, observation must be a dict with the key {each!r}")
            episode.check(observation[each])
        return {each: episode.act(observation[each]) for each, episode in episodes.items()}

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """Records an action that a person or a script chose, as a demonstration for the policy to imitate."""
        self._episode(episode_id).record(observation, action)

    def log_returns(
        self,
        episode_id: str,
        reward: Any,
        info: object = None,
        multiagent_done_dict: Mapping[Any, bool] | None = None,
    ) -> None:
        """Adds to the reward for the last action. The numbers in the last `info` become the metrics.

        In a multi-agent episode, `reward` and `info` are dicts by agent. An agent that `multiagent_done_dict`
        marks as done gets no action from the next `get_action`.
        """
        episode = self._episode(episode_id)
        if multiagent_done_dict is not None and not isinstance(multiagent_done_dict, Mapping):
            raise InputError("multiagent_done_dict must be a dict from agent to True or False")
        if isinstance(reward, Mapping):
            episode.reward_agents(reward, info, multiagent_done_dict or {})
        elif multiagent_done_dict is not None:
            raise InputError("with a multiagent_done_dict, reward must be a dict by agent")
        else:
            episode.reward(reward, info)

    def end_episode(
        self,
        episode_id: str,
        observation: Any,
        *,
        truncated: bool = False,
        metrics: Mapping[str, object] | None = None,
    ) -> None:
        """Ends the episode. `truncated` and `metrics` are as in `Episode.end`, and RLlib's client lacks them.

        `observation` is used only after a time limit, which `info["TimeLimit.truncated"]` also marks.
        """
        self._episode(episode_id).end(observation, bool(truncated), metrics)
        del self._episodes[episode_id]

    def update_policy_weights(self) -> None:
        """Switches to the newest weights that have arrived, without waiting for the network.

        This is needed only when `update_interval` is None or 0.
        """
        for client in self._clients.values():
            client.update()

    def status(self, policy: str | None = None) -> Status:
        """Returns the status of the named policy, or of the first. RLlib's client has no such method."""
        if policy is not None and policy not in self._clients:
            raise InputError(f"{policy!r} is not one of the policies {list(self._clients)}")
        return self._clients[next(iter(self._clients)) if policy is None else policy].status()

    def pace(self) -> Pace:
        """Starts a steady beat, as `Client.pace` does. RLlib's client has no such method."""
        return next(iter(self._clients.values())).pace()

    def close(self) -> None:
        """Closes every connection, as `Client.close` does. RLlib's client does not have this method.

        It is also called when this object is garbage collected, and when the program exits.
        """
        atexit.unregister(self._finalizer)
        self._finalizer()

    def _episode(self, episode_id: Any) -> MultiAgentEpisode:
        if not (isinstance(episode_id, Hashable) and episode_id in self._episodes):
            ended = isinstance(episode_id, Hashable) and episode_id in self._used_ids
            raise InputError(f"episode {episode_id!r} {'has ended' if ended else 'was never started'}")
        return self._episodes[episode_id]


def _spaces(name: str, spec: object) -> dict[str, object]:
    """Returns `Client`'s space arguments for one entry of `policies`: None, a pair or RLlib's 4-tuple."""
    match spec:
        case None:
            return {}
        case (observation, action) | (_, observation, action, _):
            return {"observation_space": observation, "action_space": action}
    raise InputError(f"policies[{name!r}] must be None or (observation_space, action_space)")


def _with_agent_only(mapping: Callable[..., str]) -> Callable[[Any], str]:
    """Wraps a policy mapping to take only an agent id. RLlib's episode and worker arguments get None."""
    required = [
        each
        for each in inspect.signature(mapping).parameters.values()
        if each.default is each.empty and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return lambda agent: mapping(agent, *[None] * (len(required) - 1))


def _close_all(clients: Mapping[str, Client]) -> None:
    for client in clients.values():
        client.close()
