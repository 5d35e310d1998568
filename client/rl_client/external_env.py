"""A replacement for RLlib's `ExternalEnv`, the base class of a game that drives its own episodes."""

from typing import Any

from gymnasium import Space

from rl_shared.errors import InputError


class ExternalEnv:
    """What `PolicyClient.env` is. Pass an instance of your own subclass as `PolicyClient(address, env=...)`.

    Its episode methods are those of that client, with the same arguments. It is not a thread: call `run`
    yourself, on the thread that the game needs.
    """

    _policy_client: Any = None

    def __init__(
        self, action_space: Space[Any], observation_space: Space[Any], max_concurrent: int | None = None
    ) -> None:
        """`max_concurrent` is accepted for compatibility, and not used."""
        self.action_space, self.observation_space = action_space, observation_space

    def run(self) -> None:
        """Plays the game. Override it, or drive the game from outside through `PolicyClient.env`."""
        raise NotImplementedError(f"{type(self).__name__} has no run method of its own")

    def start_episode(self, *arguments: Any, **keywords: Any) -> Any:
        return self._joined().start_episode(*arguments, **keywords)

    def get_action(self, *arguments: Any, **keywords: Any) -> Any:
        return self._joined().get_action(*arguments, **keywords)

    def log_action(self, *arguments: Any, **keywords: Any) -> None:
        self._joined().log_action(*arguments, **keywords)

    def log_returns(self, *arguments: Any, **keywords: Any) -> None:
        self._joined().log_returns(*arguments, **keywords)

    def end_episode(self, *arguments: Any, **keywords: Any) -> None:
        self._joined().end_episode(*arguments, **keywords)

    def _joined(self) -> Any:
        if self._policy_client is None:
            raise InputError("this environment has no client yet; pass it as PolicyClient(address, env=...)")
        return self._policy_client


class SpacesOnlyEnv(ExternalEnv):
    """The `env` of a client that was given none. It explains why a game's own attributes are missing."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"client.env has no {name!r}. The server holds no game, so make yours here, and pass it as "
            "PolicyClient(address, env=...)"
        )
