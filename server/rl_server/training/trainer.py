"""Joins one policy's learner to its encoder. Every call here blocks, and runs on the training thread."""

import copy
import hashlib
import math
import secrets
import time
from collections.abc import Sequence
from functools import partial

import torch

from rl_server.config.settings import Settings
from rl_server.storage.policy_file import SavedPolicy
from rl_server.storage.recovery import StoredRun
from rl_server.training import restore
from rl_server.training.algo.imitation import demonstration_slots
from rl_server.training.algo.learner import Learner
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.encoder.encoder import Encoder
from rl_server.training.encoder.first_version import first_version, resumed_version
from rl_server.training.encoder.state_sample import StatePool
from rl_server.training.interface import ImitationBatch, PolicyInfo, StoppingError, UpdateResult
from rl_server.training.model.actor_critic import Actor
from rl_server.training.model.bodies import Factory, ModelError
from rl_server.training.model.onnx_export import export_graph
from rl_server.training.parallel.distributed_learner import DistributedLearner
from rl_shared.packing import Array, compress
from rl_shared.protocol.messages import MAX_MEMORY, Model
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.replica import MAX_WEIGHTS


class Trainer:
    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        factory: Factory | None,
        spaces: Spaces,
        source: StoredRun | SavedPolicy | None = None,
        steps: int = 0,
        group: DistributedLearner | None = None,
    ) -> None:
        """`steps` have been trained on already."""
        if factory is None:
            # That device has shapes and no storage, so a huge model costs nothing to refuse.
            with torch.device("meta"):
                _check_size(Actor(spaces, settings.model))
        past = source if isinstance(source, StoredRun) else None
        drawn = int(past.checkpoint.arrays["seed"]) if past else secrets.randbelow(1 << 31)
        self._seed, self._steps = drawn if settings.seed is None else settings.seed, steps
        self.learner = Learner(spaces, settings, factory, device, self._seed)
        self._group = group
        actor = self.learner.module.actor
        _check_size(actor)
        if isinstance(source, SavedPolicy):
            restore.load_actor(self.learner, source, spaces)
        record = restore.load_checkpoint(self.learner, past) if past else None

        def seeded(name: str) -> bool:
            # A custom model's first weights may be pretrained, or chosen with care.
            return source is None and not (factory and name.startswith("network.body."))

        if record:
            model, first = record.model, resumed_version(actor.weights(), record.model.seed, record.history)
        else:
            seed = hashlib.sha256(str(self._seed).encode()).digest()[:16]
            lossless = settings.stream.mode == "lossless"
            first = first_version(actor.weights(), seed, seeded=seeded, lossless=lossless)
            self.learner.start_from(first.weights)
            graph = compress(export_graph(actor))
            model = Model(*spaces.descriptions, graph, first.replica.specs, seed, actor.memory_size)
        parameters = sum(parameter.numel() for parameter in actor.parameters())
        self.policy = PolicyInfo(
            spaces,
            model,
            first.replica,
            first.keyframe,
            parameters,
            str(self.learner.device),
            resumed=record is not None,
        )
        self._encoder = Encoder(actor, first, settings.stream.kl_fraction)
        self._pool = StatePool(actor, settings.model.memory_steps)
        if past and record:
            self._encoder.restore(
                restore.section(past, "encoder."), at_its_version=past.checkpoint_is_current
            )
            self._pool.restore(restore.section(past, "sample."))
        self.last_progress_at = -math.inf
        self._stopping = False
        actor.network.register_forward_pre_hook(lambda *_: self._stir())

    def train(
        self,
        fragments: Sequence[Fragment],
        imitation: ImitationBatch | None = None,
        budget_bytes: float = math.inf,
    ) -> UpdateResult:
        """Trains on play, demonstrations or both, and encodes. If that raises, the learner is as it was."""
        learner, spaces, actor = self.learner, self.policy.spaces, self.learner.module.actor
        started, before = time.perf_counter(), learner.snapshot()
        try:
            figures: dict[str, float] = {}
            slots = shown = None
            if imitation is not None:
                slots = shown = demonstration_slots(imitation.demonstrations, spaces, actor, learner.device)
                if imitation.warm_start_steps:
                    figures |= learner.warm_start(shown, imitation.warm_start_steps)
            if fragments:
                slots = RolloutBatch(fragments, spaces, learner.device)
                update = partial(self._group.update, learner, self._stir) if self._group else learner.update
                figures |= update(slots, self._steps, shown, imitation.weight if imitation else 0.0)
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
        return UpdateResult(encoded, figures)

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
        self.last_progress_at = time.monotonic()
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
