"""Takes the trainer's part in the protocol of Godot RL Agents.

A message is a little-endian uint32 length, and then that much JSON. The trainer asks and the game answers.
The game has a fixed list of agents, which all act in every step and reset themselves.
"""

import contextlib
import itertools
import json
import re
from io import BufferedIOBase
from typing import Any

from rl_client.acting.inputs import MAX_NUMBER, is_metric_name
from rl_client.bridge.agents import AgentError, Agents, Entry
from rl_client.bridge.godot_spaces import read_observation, read_spaces
from rl_client.bridge.policies import Policies
from rl_client.bridge.values import MAX_MESSAGE_BYTES, to_json
from rl_client.episodes import MAX_OPEN_EPISODES
from rl_shared.errors import InputError
from rl_shared.protocol.messages import MAX_METRICS
from rl_shared.spaces.layout import Spaces

DEFAULT_PORT = 11008
_HANDSHAKE = {"type": "handshake", "major_version": "0", "minor_version": "7"}
_SHARED_POLICY = "shared_policy"
"""What the add-on calls the policy of an agent that names none."""
_NOT_FINITE = re.compile(rb"(?:-nan|nan|inf)(?=[\]},])")
_IN_JSON = {b"nan": b"NaN", b"-nan": b"NaN", b"inf": b"Infinity"}
"""Python's words for the numbers that JSON lacks, by Godot's."""


def serve(policies: Policies, incoming: BufferedIOBase, outgoing: BufferedIOBase) -> None:
    """Plays one game until it leaves. The protocol cannot report an error, so one makes the game quit."""
    game, agents = _Game(incoming, outgoing), Agents(policies)
    try:
        with contextlib.suppress(EOFError):
            game.send(_HANDSHAKE)
            names = _join(game.ask({"type": "env_info"}, "env_info"), policies, agents)
            message = game.ask({"type": "reset"}, "reset")
            while not policies.is_closing:
                message = game.ask({"type": "action", "action": _step(message, names, agents)}, "step")
    finally:
        agents.abandon_all()
        with contextlib.suppress(OSError):
            game.send({"type": "close"})


class _Game:
    """The framing of messages. The thread that talks to the game owns it."""

    def __init__(self, incoming: BufferedIOBase, outgoing: BufferedIOBase) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def send(self, message: dict[str, Any]) -> None:
        data = to_json(message)
        self._outgoing.write(len(data).to_bytes(4, "little") + data)
        self._outgoing.flush()

    def ask(self, message: dict[str, Any], answer_type: str) -> dict[str, Any]:
        """Raises `EOFError` if the game has left."""
        self.send(message)
        if (size := int.from_bytes(self._read(4), "little")) > MAX_MESSAGE_BYTES:
            limit = f"a message has more than {MAX_MESSAGE_BYTES:,} bytes"
            raise InputError(f"the game does not speak the protocol of Godot RL Agents, or {limit}")
        data = _NOT_FINITE.sub(lambda found: _IN_JSON[found[0]], self._read(size))
        try:
            answer = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the game's message is not JSON: {error}") from None
        if not (isinstance(answer, dict) and answer.get("type") == answer_type):
            raise InputError(f"a message of type {answer_type} was due, but the game sent {data!r:.100}")
        return answer

    def _read(self, size: int) -> bytes:
        if len(data := self._incoming.read(size)) < size:
            raise EOFError
        return data


def _join(info: dict[str, Any], policies: Policies, agents: Agents) -> list[str]:
    """Joins each policy, and returns the name of each agent's."""
    if not (type(count := info.get("n_agents")) is int and 0 < count <= MAX_OPEN_EPISODES):
        raise InputError(f"n_agents is {count!r:.40}, but must be from 1 to {MAX_OPEN_EPISODES:,}")
    # Godot 3 describes only the first agent.
    fields = "observation_space", "action_space"
    info |= {field: count * [info[field]] for field in fields if isinstance(info.get(field), dict)}
    given = _by_agent(info, "agent_policy_names", count, _SHARED_POLICY)
    default = _SHARED_POLICY if _SHARED_POLICY in policies.options.renamed else policies.options.unnamed
    names = [default if each == _SHARED_POLICY else str(each) for each in given]
    wanted: dict[str, Spaces] = {}
    for index, described in enumerate(zip(*(_by_agent(info, x, count) for x in fields), strict=True)):
        spaces = read_spaces(*described)
        first = wanted.setdefault(names[index], spaces)
        if found := first.difference(spaces.observation, spaces.action):
            problem = "{} is {!s}, but {!s} for the first agent of its policy".format(*found)
            raise AgentError(str(index), f"{problem}; give it a policy_name of its own")
    agents.players = {name: policies.join(name, spaces) for name, spaces in wanted.items()}
    return names


def _step(message: dict[str, Any], names: list[str], agents: Agents) -> list[Any]:
    """Returns each agent's action. The observation beside `done` begins that agent's next episode."""
    count = len(names)
    observations, infos = _by_agent(message, "obs", count), _by_agent(message, "info", count, {})
    rewards, dones = _by_agent(message, "reward", count, 0), _by_agent(message, "done", count, False)
    ended, acting = {}, {}
    for index, name in enumerate(names):
        agent, reward = str(index), rewards[index]
        if dones[index]:
            ended[agent], reward = Entry(reward=reward, done=True, metrics=_metrics(infos[index])), None
        try:
            observation = read_observation(agents.players[name].spaces.observation, observations[index])
            if observation is None:
                raise InputError("its observation is null")
        except InputError as error:
            raise AgentError(agent, error) from None
        acting[agent] = Entry(observation, reward, opening={"policy": name})
    agents.step(ended)
    actions = agents.step(acting).actions
    return [actions[agent] for agent in acting]


def _metrics(info: object) -> dict[str, float]:
    """Returns the numbers in an agent's `info`, such as `is_success`. It may hold anything else too."""
    items = info.items() if isinstance(info, dict) else ()
    numbers = ((key, x) for key, x in items if isinstance(x, int | float) and abs(x) <= MAX_NUMBER)
    return dict(itertools.islice((each for each in numbers if is_metric_name(each[0])), MAX_METRICS))


def _by_agent(message: dict[str, Any], field: str, count: int, default: object = None) -> list[Any]:
    """A field without a `default` is required."""
    values = message.get(field, None if default is None else count * [default])
    if not (isinstance(values, list) and len(values) == count):
        raise InputError(f"{field} must have an entry for each of {count} agents, but is {values!r:.100}")
    return values
