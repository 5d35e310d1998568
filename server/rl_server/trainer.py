"""Joins one policy's learner to its encoder. Every call here blocks, and runs on the training thread."""

import hashlib
import math
import secrets
import time
from collections.abc import Sequence

import torch

from rl_server.coach import Lesson
from rl_server.learning.bodies import Factory, ModelError
from rl_server.learning.export import export_graph
from rl_server.learning.imitation import demonstration_slots
from rl_server.learning.learner import Learner
from rl_server.learning.model import Actor
from rl_server.learning.slots import Slots
from rl_server.run import Start, Update
from rl_server.settings import Settings
from rl_server.storage.policy_file import SavedPolicy
from rl_server.stream.encoder import Encoder
from rl_server.stream.origin import origin
from rl_server.stream.sample import Pool
from rl_shared.errors import Error
from rl_shared.fragment import Fragment
from rl_shared.layout import Spaces
from rl_shared.messages import Model
from rl_shared.packing import compress
from rl_shared.replica import MAX_WEIGHTS

_MAX_MEMORY = 1 << 18


class Trainer:
    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        factory: Factory | None,
        spaces: Spaces,
        saved: SavedPolicy | None = None,
        steps: int = 0,
    ) -> None:
        if factory is None:
            with torch.device(
                "meta"
            ):  # It has shapes and no storage, so a huge model costs nothing to refuse.
                _check_size(Actor(spaces, settings.model))
        seed = secrets.randbelow(1 << 31) if settings.seed is None else settings.seed
        weights_seed = hashlib.sha256(str(seed).encode()).digest()[:16]
        self.learner = Learner(spaces, settings, factory, device, seed)
        actor = self.learner.module.actor
        _check_size(actor)
        if saved is not None:
            self.learner.module.inherit(_fitting_weights(saved, spaces, actor), saved.manifest.steps)

        def seeded(name: str) -> bool:
            # A custom model's first weights may be pretrained, or chosen with care.
            return saved is None and not (factory and name.startswith("network.body."))

        first = origin(
            actor.weights(), weights_seed, seeded=seeded, lossless=settings.stream.mode == "lossless"
        )
        self.learner.start_from(first.weights)
        graph = compress(export_graph(actor))
        self.start = Start(
            spaces,
            Model(*spaces.descriptions, graph, first.replica.specs, weights_seed, actor.memory_size),
            first.replica,
            first.keyframe,
            parameters=sum(parameter.numel() for parameter in actor.parameters()),
            device=str(self.learner.device),
        )
        self._encoder = Encoder(actor, first, settings.stream.kl_fraction)
        self._pool = Pool(actor, settings.model.memory_steps)
        self._steps = steps

    def train(
        self, fragments: Sequence[Fragment], lesson: Lesson | None = None, budget_bytes: float = math.inf
    ) -> Update:
        """Trains on play, demonstrations or both, and encodes. If that raises, the learner is as it was."""
        learner, spaces, actor = self.learner, self.start.spaces, self.learner.module.actor
        started, before = time.perf_counter(), learner.snapshot()
        steps, self._steps = self._steps, self._steps + sum(fragment.steps for fragment in fragments)
        try:
            figures: dict[str, float] = {}
            slots = shown = None
            if lesson is not None:
                slots = shown = demonstration_slots(lesson.demonstrations, spaces, actor, learner.device)
                if lesson.warm_start_steps:
                    figures |= learner.warm_start(shown, lesson.warm_start_steps)
            if fragments:
                slots = Slots(fragments, spaces, learner.device)
                figures |= learner.update(slots, steps, shown, lesson.weight if lesson else 0.0)
            assert slots is not None
            assert learner.rows is not None
            trained = time.perf_counter()
            samples = self._pool.renew(slots, learner.rows)
            encoded, found = self._encoder.encode(actor.weights(), *samples, budget_bytes)
        except Exception:
            learner.restore(before)
            raise
        figures |= {
            **found._asdict(),
            "train_s": trained - started,
            "encode_s": time.perf_counter() - trained,
        }
        return Update(encoded, figures)

    def interrupt(self) -> None:
        """From any thread: ends the running update, which may have minutes to go, and every later one."""

        def refuse(*_: object) -> None:
            raise Error("the server is stopping")

        self.learner.module.actor.network.register_forward_pre_hook(refuse)


def _check_size(actor: Actor) -> None:
    weights = sum(tensor.numel() for tensor in actor.weights().values())
    if weights > MAX_WEIGHTS:
        reason = f"the model needs {weights:,} weights, past the limit of {MAX_WEIGHTS:,}"
        raise ModelError(f"{reason}: shrink the observation, or the model on the server")
    if actor.memory_size > _MAX_MEMORY:
        reason = f"the memory needs {actor.memory_size:,} numbers, past the limit of {_MAX_MEMORY:,}"
        raise ModelError(f"{reason}: shrink model.memory_size or model.memory_steps")


def _fitting_weights(saved: SavedPolicy, spaces: Spaces, actor: Actor) -> dict[str, torch.Tensor]:
    if found := saved.spaces.difference(spaces.observation, spaces.action):
        raise ModelError("{} is {!s} in this game, but {!s} in {}".format(*found, saved.path))
    wanted = {name: tuple(tensor.shape) for name, tensor in actor.weights().items()}
    held = {name: saved.weights[name].shape for name in saved.manifest.tensors if name in saved.weights}
    for name in sorted(wanted | held):
        if wanted.get(name) != held.get(name):
            shapes = f"{name} is {held.get(name, 'absent')} there, but {wanted.get(name, 'absent')} here"
            advice = (
                "Use the model settings that it was trained with, or start afresh with another --data-dir"
            )
            raise ModelError(f"{saved.path} does not fit the model settings: {shapes}. {advice}")
    return {name: torch.tensor(saved.weights[name]) for name in wanted}
