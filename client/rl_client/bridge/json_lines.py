"""The bridge's own protocol: a line of JSON in, and a line of JSON out."""

from io import BufferedIOBase
from typing import Any

from rl_client.bridge import requests
from rl_client.bridge.agents import AgentError, Agents
from rl_client.bridge.policies import Policies
from rl_client.bridge.values import MAX_MESSAGE_BYTES, to_json
from rl_shared.errors import Error, InputError

DEFAULT_PORT = 11009
_SKIP_BYTES = 1 << 20


def serve(policies: Policies, incoming: BufferedIOBase, outgoing: BufferedIOBase) -> None:
    """Answers one game until it leaves. Raises `InputError` if its first line is not a hello.

    A web page can send text to a port on loopback, but its first line is always that of an HTTP request.
    """

    def send(answer: dict[str, Any]) -> None:
        outgoing.write(to_json(answer) + b"\n")
        outgoing.flush()

    agents, has_greeted = Agents(policies), False
    try:
        while line := incoming.readline(MAX_MESSAGE_BYTES + 1):
            try:
                if len(line) > MAX_MESSAGE_BYTES:
                    raise InputError(f"a line may have at most {MAX_MESSAGE_BYTES:,} bytes")
                message = requests.decode(line)
                if not (has_greeted := has_greeted or message.get("hello") is not None):
                    raise InputError("it has no such field")
                send(_answer(requests.read(message), policies, agents))
            except (Error, RecursionError) as error:  # A value may be nested too deep to look at.
                if not has_greeted:
                    send({"error": (problem := f'the first line must be {{"hello": {{...}}}}, but {error}')})
                    raise InputError(problem) from None
                while line and not line.endswith(b"\n"):
                    line = incoming.readline(_SKIP_BYTES)
                send(
                    {"error": str(error)} | ({"agent": error.agent} if isinstance(error, AgentError) else {})
                )
    finally:
        agents.abandon_all()


def _answer(request: requests.Hello | requests.Request, policies: Policies, agents: Agents) -> dict[str, Any]:
    if isinstance(request, requests.Hello):
        return _welcome(request, policies, agents)
    if not agents.players:
        raise InputError("no hello has succeeded yet")
    answer: dict[str, Any] = {}
    if request.agents is not None:
        answer["actions"], parameters = agents.step(request.agents)
        if parameters:
            answer["parameters"] = parameters
    if request.caps:
        policies.source.set_caps(request.caps)
    if request.wants_status:
        answer["status"] = {name: player.status() for name, player in agents.players.items()}
    return answer


def _welcome(hello: requests.Hello, policies: Policies, agents: Agents) -> dict[str, Any]:
    name = policies.options.unnamed if hello.policy is None else hello.policy
    player = agents.players[name] = policies.join(name, hello.spaces)
    answer = {"version": player.status()["version"]}
    if hello.spaces is None:
        answer["observation_space"] = str(player.spaces.observation)
        answer["action_space"] = str(player.spaces.action)
    return answer
