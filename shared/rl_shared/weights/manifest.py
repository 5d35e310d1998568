"""The JSON metadata of an exported ONNX policy. docs/export.md describes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from rl_shared import schema
from rl_shared.errors import InputError
from rl_shared.spaces.description import Description
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.real_time import RealTime

KEY = "rl_client"
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    """The spaces, version and origin of an exported policy. It is immutable, so any thread may read it."""

    format: int
    policy: str
    observation_space: Description
    """The space of the graph's input: with any stacked frames, and without the fields of `critic_only`."""
    action_space: Description
    memory: int
    tensors: tuple[str, ...]
    """The names of the ONNX initializers that are weights. The others are constants of the graph."""
    version: int
    steps: int
    """How many steps this version had been trained on, over all starts of the server."""
    evaluation_return: float | None = None
    evaluation_episodes: int | None = None
    """How many episodes `evaluation_return` is the mean of. Older files lack it."""
    real_time: RealTime | None = None
    critic_only: tuple[str, ...] = ()
    """The names of the fields that only the critic saw."""
    training_space: Description | None = None
    """The observation space with those fields, if there are any."""
    image_size: int = 0
    """The longer side that the graph shrinks large images to, or 0 if it shrinks none."""
    rating: float | None = None
    """Its rating in the league, if that has made it the best."""
    lesson: int | None = None
    """The lesson that `evaluation_return` was measured in."""

    def training_spaces(self) -> Spaces:
        """Returns the spaces that clients joined the policy with."""
        observation = self.training_space or self.observation_space
        return Spaces.described(observation, self.action_space, self.real_time)

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def find(cls, metadata: Mapping[str, str]) -> "Manifest":
        """Reads the manifest from an ONNX model's metadata. Raises if it is missing or has another format."""
        if KEY not in metadata:
            raise InputError("it was not written by rl-server")
        raw = json.loads(metadata[KEY])
        if isinstance(raw, dict) and raw.get("format") != FORMAT:
            raise InputError(f"it has format {raw.get('format')}, and this release reads {FORMAT}: upgrade")
        manifest: Manifest = schema.read(cls, raw, "its description")
        return manifest
