"""Joins one policy's learner to its encoder. Every call here blocks, and runs on the training thread."""

import copy
import hashlib
import math
import secrets
import time
from collections.abc import Sequence
from functools import partial

import torch

from rl_server import inheritance
from rl_server.coach import Lesson
from rl_server.learning.bodies import Factory, ModelError
from rl_server.learning.export import export_graph
from rl_server.learning.imitation import demonstration_slots
from rl_server.learning.learner import Learner
from rl_server.learning.model import Actor
from rl_server.learning.slots import Slots
from rl_server.learning.team import Team
from rl_server.recovery import Past
from rl_server.run import Start, Update
from rl_server.settings import Settings
from rl_server.storage.policy_file import SavedPolicy
from rl_server.stream.encoder import Encoder
from rl_server.stream.origin import continuation, origin
from rl_server.stream.sample import Pool
from rl_server.training_thread import StoppingError
from rl_shared.fragment import Fragment
from rl_shared.layout import Spaces
from rl_shared.messages import MAX_MEMORY, Model
from rl_shared.packing import Array, compress
from rl_shared.replica import MAX_WEIGHTS


class Trainer:
    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        factory: Factory | None,
        spaces: Spaces,
        source: Past | SavedPolicy | None = None,
        steps: int = 0,
        team: Team | None = None,
    ) -> None:
        """`steps` have been trained on already."""
        if factory is None:
            # That device has shapes and no storage, so a huge model costs nothing to refuse.
            with torch.device("meta"):
                _check_size(Actor(spaces, settings.model))
        past = source if isinstance(source, Past) else None
        drawn = int(past.checkpoint.arrays["seed"]) if past else secrets.randbelow(1 << 31)
        self._seed, self._steps = drawn if settings.seed is None else settings.seed, steps
        self.learner = Learner(spaces, settings, factory, device, self._seed)
        self._team = team
        actor = self.learner.module.actor
        _check_size(actor)
        if isinstance(source, SavedPolicy):
            inheritance.take_actor(self.learner, source, spaces)
        record = inheritance.take_learner(self.learner, past) if past else None

        def seeded(name: str) -> bool:
            # A custom model's first weights may be pretrained, or chosen with care.
            return source is None and not (factory and name.startswith("network.body."))

        if record:
            model, first = record.model, continuation(actor.weights(), record.model.seed, record.history)
        else:
            seed = hashlib.sha256(str(self._seed).encode()).digest()[:16]
            lossless = settings.stream.mode == "lossless"
            first = origin(actor.weights(), seed, seeded=seeded, lossless=lossless)
            self.learner.start_from(first.weights)
            graph = compress(export_graph(actor))
            model = Model(*spaces.descriptions, graph, first.replica.specs, seed, actor.memory_size)
        parameters = sum(parameter.numel() for parameter in actor.parameters())
        self.start = Start(
            spaces,
            model,
            first.replica,
            first.keyframe,
            parameters,
            str(self.learner.device),
            resumed=record is not None,
        )
        self._encoder = Encoder(actor, first, settings.stream.kl_fraction)
        self._pool = Pool(actor, settings.model.memory_steps)
        if past and record:
            self._encoder.restore(inheritance.section(past, "encoder."), at_its_version=past.is_level)
            self._pool.restore(inheritance.section(past, "sample."))
        self.stirred_at = -math.inf
        self._stopping = False
        actor.network.register_forward_pre_hook(lambda *_: self._stir())

    def train(
        self, fragments: Sequence[Fragment], lesson: Lesson | None = None, budget_bytes: float = math.inf
    ) -> Update:
        """Trains on play, demonstrations or both, and encodes. If that raises, the learner is as it was."""
        learner, spaces, actor = self.learner, self.start.spaces, self.learner.module.actor
        started, before = time.perf_counter(), learner.snapshot()
        try:
            figures: dict[str, float] = {}
            slots = shown = None
            if lesson is not None:
                slots = shown = demonstration_slots(lesson.demonstrations, spaces, actor, learner.device)
                if lesson.warm_start_steps:
                    figures |= learner.warm_start(shown, lesson.warm_start_steps)
            if fragments:
                slots = Slots(fragments, spaces, learner.device)
                update = partial(self._team.update, learner, self._stir) if self._team else learner.update
                figures |= update(slots, self._steps, shown, lesson.weight if lesson else 0.0)
            assert slots is not None
            assert learner.rows is not None
            trained = time.perf_counter()
            pool = copy.copy(self._pool)
            samples = pool.renew(slots, learner.rows)
            encoded, found = self._encoder.encode(actor.weights(), *samples, budget_bytes)
        except Exception:
            learner.restore(before)
            raise
        self._pool = pool
        self._steps += sum(fragment.steps for fragment in fragments)
        figures |= {
            **found._asdict(),
            "train_s": trained - started,
            "encode_s": time.perf_counter() - trained,
        }
        return Update(encoded, figures)

    def state(self) -> dict[str, Array]:
        """All that the next update depends on."""
        sections = {
            "learner": self.learner.snapshot(),
            "encoder": self._encoder.state(),
            "sample": self._pool.state(),
        }
        named = {f"{part}.{name}": each for part, state in sections.items() for name, each in state.items()}
        return {
            name: each.cpu().numpy() for name, each in (named | {"seed": torch.tensor(self._seed)}).items()
        }

    def interrupt(self) -> None:
        """From any thread: ends the running update, which may have minutes to go, and every later one."""
        self._stopping = True

    def _stir(self) -> None:
        self.stirred_at = time.monotonic()
        if self._stopping:
            raise StoppingError


def _check_size(actor: Actor) -> None:
    weights = sum(tensor.numel() for tensor in actor.weights().values())
    if weights > MAX_WEIGHTS:
        reason = f"the model needs {weights:,} weights, past the limit of {MAX_WEIGHTS:,}"
        raise ModelError(f"{reason}: shrink the observation, or the model on the server")
    if actor.memory_size > MAX_MEMORY:
        reason = f"the memory needs {actor.memory_size:,} numbers, past the limit of {MAX_MEMORY:,}"
        raise ModelError(f"{reason}: shrink model.memory_size or model.memory_steps")
