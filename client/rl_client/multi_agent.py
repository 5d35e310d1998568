"""The episodes behind `PolicyClient`. As in RLlib, an episode has one agent, or several in dicts."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rl_client.acting import inputs
from rl_client.acting.context import dry_run
from rl_client.acting.policy import Policy
from rl_client.client import Client, Status
from rl_client.episode import Episode
from rl_client.episodes import Episodes
from rl_shared.errors import InputError
from rl_shared.protocol.messages import MAX_METRICS

_log = logging.getLogger(__name__)

_SINGLE_AGENT = object()
"""The agent id that is used internally when an episode's values are not dicts by agent."""


class AgentClient(Client):
    """The `Client` for one policy of a `PolicyClient`. Any thread may use it.

    It can validate a step without playing it. With `manual_updates`, it keeps its version until `update()`.
    """

    def __init__(self, link: str, *, manual_updates: bool, **options: Any) -> None:
        super().__init__(link, **options)
        self.depth = _depth(self.observation_space)
        """How deeply dicts are nested in one agent's observation."""
        self.dry_run = dry_run(self._context.spaces, options.get("invalid", "raise"))
        self._pinned, self._warned = self._session.policy, False
        if manual_updates:
            self._get_policy = self._pinned_policy
            self._episodes = Episodes(self._context, self._get_policy, self._outbox, self._session)

    def update(self) -> None:
        """Switches to the newest version that has arrived."""
        self._require_own_process()
        self._pinned = self._session.policy

    def check(self, observation: object, *action: object) -> None:
        """Raises `InputError` if the observation or the optional action is invalid. Changes nothing."""
        self.dry_run.check(observation, None, *action)

    def status(self) -> Status:
        policy = self._get_policy()
        return dataclasses.replace(super().status(), version=None if policy is None else policy.version)

    def _pinned_policy(self) -> Policy | None:
        pinned, grant = self._pinned or self._session.policy, self._session.uploader.grant
        if pinned and grant and pinned.version < grant.min_version and not (grant.finished or self._warned):
            self._warned = True
            _log.warning(
                "The held weights are too old to learn from, so steps are skipped until "
                "update_policy_weights(). Call it more often, or raise the server's train.max_lag."
            )
        return pinned


@dataclasses.dataclass(frozen=True)
class _Info:
    """What is kept of an agent's latest `info`, which may hold anything."""

    numbers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Its plain numbers, and those of its `metrics` entry, which become the episode's metrics."""
    timed_out: bool = False
    """Whether the `TimeLimit` wrapper of the older gym has ended the game."""

    @classmethod
    def of(cls, info: Mapping[Any, Any]) -> "_Info":
        own = info.get("metrics")
        numbers = {
            name: float(value)
            for name, value in [*(own.items() if isinstance(own, Mapping) else ()), *info.items()]
            if isinstance(value, int | float | np.integer | np.floating | np.bool_)
            and inputs.is_metric_name(name)
            if abs(value if isinstance(value, int) else float(value)) <= inputs.MAX_NUMBER
        }
        return cls(numbers, bool(numbers.pop("TimeLimit.truncated", False)))


class MultiAgentEpisode:
    """An RLlib episode, which holds one `Episode` for each agent. Use it from one thread at a time.

    A call validates the values of all agents first, so a call that raises has changed nothing for any agent.
    """

    def __init__(
        self, clients: Mapping[str, AgentClient], mapping: Callable[[Any], str] | None, *, training: bool
    ) -> None:
        self._clients, self._mapping, self._training = clients, mapping, training
        self._is_multi_agent: bool | None = True if mapping else None
        """Whether values come in dicts by agent. It is None until the first call shows that."""
        self._agent_clients: dict[object, AgentClient] = {}
        """The client of each agent. It is cached because the policy mapping may be random."""
        self._episodes: dict[object, Episode] = {}
        self._done: set[object] = set()
        """Agents marked done since the last step. They can be rewarded until the next, and skip it."""
        self._ended: set[object] = set()
        """Agents whose episodes have ended. Their rewards are ignored unless they act again."""
        self._infos: dict[object, _Info] = {}

    def check(self, observation: Any) -> None:
        """Raises `InputError` if the observation of any acting agent is invalid."""
        for agent, agent_observation in self._acting_agents(observation).items():
            with _agent_in_errors(agent):
                self._client_for(agent).check(agent_observation)

    def act(self, observation: Any) -> Any:
        acting = self._acting_agents(observation)
        if _SINGLE_AGENT in acting:
            action = self._episode(_SINGLE_AGENT).act(observation)
            self._is_multi_agent = False
            return action
        self.check(observation)
        self._end_done_agents()
        return {
            agent: self._episode(agent).act(agent_observation) for agent, agent_observation in acting.items()
        }

    def record(self, observation: Any, action: Any) -> None:
        acting = self._acting_agents(observation)
        if _SINGLE_AGENT in acting:
            self._episode(_SINGLE_AGENT).record(observation, action)
            self._is_multi_agent = False
            return
        for agent, agent_observation in acting.items():
            if not (isinstance(action, Mapping) and agent in action):
                raise InputError(f"action must be a dict by agent, with the key {agent!r}")
            with _agent_in_errors(agent):
                self._client_for(agent).check(agent_observation, action[agent])
        self._end_done_agents()
        for agent, agent_observation in acting.items():
            self._episode(agent).record(agent_observation, action[agent])

    def reward(self, amount: object, info: object) -> None:
        if self._is_multi_agent:
            raise InputError("this episode has several agents, so reward must be a dict by agent")
        self._episode(_SINGLE_AGENT).reward(amount)
        self._is_multi_agent = False
        self._note_info(_SINGLE_AGENT, info)

    def reward_agents(
        self, amounts: Mapping[object, object], infos: object, done: Mapping[object, bool]
    ) -> None:
        """Adds each agent's reward, and notes which agents are done. The key `__all__` marks every agent."""
        if self._is_multi_agent is False:
            raise InputError("this episode has one agent, so reward must be a number")
        rewarded = [agent for agent in amounts if agent not in self._ended]
        for agent in rewarded:
            inputs.number(f"reward[{agent!r}]", amounts[agent], self._client_for(agent).dry_run.invalid)
        for agent in rewarded:
            self._episode(agent).reward(amounts[agent])
        for agent in self._episodes.keys() & (infos.keys() if isinstance(infos, Mapping) else ()):
            self._note_info(agent, infos[agent])  # type: ignore[index]
        self._is_multi_agent = True
        self._done -= {agent for agent, is_done in done.items() if not is_done}
        self._done |= {agent for agent, is_done in done.items() if is_done}
        if done.get("__all__"):
            self._done |= {*self._episodes, *self._ended}

    def end(self, observation: Any, truncated: bool, metrics: Mapping[str, object] | None) -> None:
        """Ends every agent's episode. A time limit, given here or in an `info`, needs `observation`."""
        last = observation if self._is_multi_agent else {_SINGLE_AGENT: observation}
        cut_off = {}
        for agent in self._episodes:
            client, own = self._client_for(agent), last.get(agent) if isinstance(last, Mapping) else None
            inputs.metrics({} if metrics is None else metrics, client.dry_run.invalid)
            is_told = truncated and agent not in self._done
            if is_told or self._infos.get(agent, _Info()).timed_out:
                # A bot that says nothing of time limits itself must not fail for one that its game reports.
                with contextlib.nullcontext() if is_told else contextlib.suppress(InputError):
                    with _agent_in_errors(agent):
                        client.dry_run.inputs.observation(own)
                    cut_off[agent] = own
        for agent in list(self._episodes):
            self._end_agent(agent, cut_off.get(agent), metrics or {})

    def _end_agent(self, agent: object, truncated_at: object, metrics: Mapping[str, object]) -> None:
        episode, info = self._episodes.pop(agent), self._infos.pop(agent, _Info())
        if episode.steps:  # An agent that only received rewards has no return to report.
            others = [each for each in info.numbers.items() if each[0] not in metrics]
            every = dict([*metrics.items(), *others][:MAX_METRICS])
            episode.end(truncated_at, truncated_at is not None, every)

    def _note_info(self, agent: object, info: object) -> None:
        if isinstance(info, Mapping) and info:
            self._infos[agent] = _Info.of(info)

    def _acting_agents(self, observation: Any) -> Mapping[object, object]:
        """Returns the observation of each agent that acts in this step."""
        is_multi_agent = self._is_multi_agent
        if is_multi_agent is None:  # A dict by agent is nested one level deeper than the observation space.
            is_multi_agent = _depth(observation) > next(iter(self._clients.values())).depth
        if not is_multi_agent:
            return {_SINGLE_AGENT: observation}
        if not isinstance(observation, Mapping):
            raise InputError("this episode has several agents, so observation must be a dict by agent")
        return {
            agent: agent_observation
            for agent, agent_observation in observation.items()
            if agent not in self._done
        }

    def _end_done_agents(self) -> None:
        for agent in self._done & self._episodes.keys():
            self._end_agent(agent, None, {})
        self._ended |= self._done
        self._is_multi_agent, self._done = True, set()

    def _client_for(self, agent: object) -> AgentClient:
        if agent not in self._agent_clients:
            name = next(iter(self._clients)) if self._mapping is None else self._mapping(agent)
            if name not in self._clients:
                raise InputError(f"policy_mapping_fn gave {name!r}, which is not in {list(self._clients)}")
            self._agent_clients[agent] = self._clients[name]
        return self._agent_clients[agent]

    def _episode(self, agent: object) -> Episode:
        """Returns the agent's episode. A new agent, or one whose episode has ended, starts a new one."""
        if agent not in self._episodes:
            self._episodes[agent] = self._client_for(agent).episode(training=self._training)
            self._ended.discard(agent)
        return self._episodes[agent]


def _depth(value: object) -> int:
    """Returns how deeply dicts are nested in a value or a space."""
    return 1 + max(map(_depth, value.values()), default=0) if isinstance(value, Mapping) else 0


@contextlib.contextmanager
def _agent_in_errors(agent: object) -> Iterator[None]:
    """Adds the agent's id to the message of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise (error if agent is _SINGLE_AGENT else InputError(f"agent {agent!r}: {error}")) from None
