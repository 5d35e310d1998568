"""Joins one policy's learner to its delta encoder: a batch of steps goes in, and a new version comes out."""

import contextlib
import copy
import dataclasses
import hashlib
import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rl_server.config.settings import Settings
from rl_server.storage.checkpoints import Checkpoint
from rl_server.storage.graph_inputs import take_full_size
from rl_server.storage.policy_file import SavedPolicy
from rl_server.storage.recovery import StoredRun
from rl_server.training import footprint, restore
from rl_server.training.algo.forward_pass import forward_pass
from rl_server.training.algo.imitation import demonstration_batch, warm_start
from rl_server.training.algo.learner import Algorithm, Learner, TrainResult
from rl_server.training.algo.replay_update import finite_fragments, observe_new_play, replay_update
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.algo.update import update
from rl_server.training.encoder.encoder import Encoder
from rl_server.training.encoder.first_version import FirstVersion, first_version, resumed_version
from rl_server.training.encoder.state_sample import StatePool
from rl_server.training.interface import ImitationBatch, PolicyInfo, Source, StoppingError, UpdateResult
from rl_server.training.model.actor_critic import Actor, DivergedError, check_on_device
from rl_server.training.model.bodies import ModelError
from rl_server.training.model.custom import CustomActor, Factory
from rl_server.training.model.onnx_export import export_graph
from rl_server.training.out_of_memory import naming_settings, release_frames
from rl_server.training.parallel.distributed_learner import DistributedLearner
from rl_server.training.turns import Turns
from rl_shared.packing import Array, compress
from rl_shared.protocol.messages import MAX_MEMORY, Model, ShrunkModel
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.replica import MAX_WEIGHTS

_Learn = Callable[[], tuple[RolloutBatch, TrainResult]]


class Trainer:
    """Trains one policy and encodes its versions. The training thread owns it, and its calls block.

    The exceptions are `interrupt`, which any thread may call, `values`, which any thread may call in its
    turn, and `state`, which a disk thread calls between updates.
    """

    @naming_settings()
    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        factory: Factory | None,
        spaces: Spaces,
        source: Source = None,
        steps: int = 0,
        distributed: DistributedLearner | None = None,
    ) -> None:
        """`steps` is how many the source counts as trained on."""
        settings = restore.with_stored_inputs(settings, spaces, source)
        spaces = restore.model_spaces(spaces, settings, source, is_custom=factory is not None)
        if factory is None:
            # The meta device has shapes and no storage, so a huge model is refused without being allocated.
            with torch.device("meta"):
                _check_size(Actor(spaces, settings.model))
        stored = source if isinstance(source, StoredRun) else None
        fallback_seed = int(stored.checkpoint.arrays["seed"]) if stored else secrets.randbelow(1 << 31)
        seed = fallback_seed if settings.seed is None else settings.seed
        self.learner = Learner(spaces, settings, factory, device, seed)
        actor = self.learner.module.actor
        _check_size(actor)
        check_on_device(actor, self.learner.module.critic)
        footprint.require_room(self.learner, runs_minibatches=distributed is None)
        if isinstance(source, SavedPolicy):
            restore.load_actor(self.learner, source)
        inheritance = restore.load_fork(self.learner, source) if isinstance(source, Checkpoint) else ""
        journal = restore.load_checkpoint(self.learner, stored) if stored else None

        if journal:
            model, first = (
                journal.model,
                resumed_version(actor.weights(), journal.model.seed, journal.history),
            )
        else:
            model, first = _begin_stream(self.learner, untrained=source is None)
        parameters = sum(parameter.numel() for parameter in actor.parameters())
        self.policy = PolicyInfo(
            spaces,
            model,
            first.replica,
            first.keyframe,
            parameters,
            str(actor.device),
            bool(journal),
            inheritance,
        )
        self._encoder = Encoder(actor, first, settings.stream.kl_fraction)
        self._state_pool = StatePool(actor, settings.model.memory_steps)
        if stored and journal:
            encoder_state = restore.section(stored.checkpoint, "encoder.")
            self._encoder.restore(encoder_state, checkpoint_is_current=stored.checkpoint_is_current)
            self._state_pool.restore(restore.section(stored.checkpoint, "sample."))
            if not self._state_pool.is_empty and settings.stream.mode != "lossless":
                journal.history.encode_detour = self._encoder.resumed_detours(self._state_pool.sample())

        self.last_progress_at = -math.inf
        """When the model last ran, by `time.monotonic()`. The event loop reads it to detect a hang."""
        self._steps, self._stopping = steps, False
        self._has_diverged = False
        """Whether an update has given NaN. The step that caused it is stored, so replay must avoid it."""
        self._before_update: dict[str, torch.Tensor] | None = None
        """The learner's state before an update that has neither succeeded nor been undone."""
        self._distributed, self._has_replayed = distributed, False
        self.turns = Turns()
        """Shared with the other policies, once the training loop has replaced it."""
        actor.network.register_forward_pre_hook(lambda *_: self._before_forward_pass())

    def train(
        self,
        fragments: Sequence[Fragment],
        imitation: ImitationBatch | None = None,
        budget_bytes: float = math.inf,
        late_steps: int = 0,
        is_self_play: bool = False,
    ) -> UpdateResult:
        """Trains on play, demonstrations or both, and encodes a delta. If it raises, nothing has changed."""
        algorithm = partial(update, late_steps=late_steps, is_self_play=is_self_play)
        learn = partial(self._learn, fragments, imitation, algorithm)
        return self._new_version(partial(self._learn_and_encode, learn, budget_bytes), fragments)

    def replay(
        self,
        fragments: Sequence[Fragment],
        rounds: Iterable[Sequence[Fragment]],
        imitation: ImitationBatch | None = None,
        budget_bytes: float = math.inf,
    ) -> UpdateResult:
        """Does what `train` does, with a round of replay for each item of `rounds`, which has at least one.

        `fragments` are the steps that no update has seen yet. They join the first round.
        """
        before = int(self.learner.module.replay.steps) + sum(each.steps for each in fragments)
        learn = partial(self._replay, fragments, rounds, imitation)
        result = self._new_version(partial(self._learn_and_encode, learn, budget_bytes), fragments)
        return dataclasses.replace(result, replayed=int(self.learner.module.replay.steps) - before)

    def roll_back(self, snapshot: Checkpoint) -> UpdateResult:
        """Makes a version with the snapshot's published weights. If it raises, nothing has changed."""

        def load() -> UpdateResult:
            restore.load_snapshot(self.learner, snapshot)
            return UpdateResult(self._encoder.jump_to(self.learner.module.actor.weights()), {})

        return self._new_version(load, ())

    def values(self, fragments: Sequence[Fragment]) -> list[float]:
        """Returns the value of each step's observation, by the critic that has been trained last."""
        learner, module = self.learner, self.learner.module
        rollout = RolloutBatch(fragments, learner.spaces, learner.device)
        predict = partial(forward_pass, rollout, module.actor, row_steps=learner.settings.model.memory_steps)
        if module.action_critic is not None and (self._has_replayed or not module.critic.returns.count):
            values = module.action_critic.in_reward_units(predict(module.coefficients).values[:, 0])
        else:
            values = predict(module.state_values).values
        return values[rollout.is_step].tolist()

    @naming_settings()
    def state(self) -> dict[str, Array]:
        """Returns the arrays of a checkpoint: all that the next update depends on."""
        self._undo()
        sections = {
            "learner": self.learner.snapshot(),
            "encoder": self._encoder.state(),
            "sample": self._state_pool.state(),
        }
        named = {f"{part}.{name}": each for part, state in sections.items() for name, each in state.items()}
        named["seed"] = torch.tensor(self.learner.seed)
        return {name: each.cpu().numpy() for name, each in named.items()}

    def interrupt(self) -> None:
        """Makes the running update, and every later one, raise `StoppingError` at its next forward pass."""
        self._stopping = True

    def _undo(self) -> None:
        """Undoes a failed update, if there is one. If even that fails, the next call tries again."""
        if self._before_update is not None:
            self.learner.module.zero_grad()
            self.learner.restore(self._before_update)
            self._before_update = None

    @naming_settings()
    def _new_version(self, make: Callable[[], UpdateResult], fragments: Sequence[Fragment]) -> UpdateResult:
        self._undo()
        self._before_update = self.learner.snapshot()
        try:
            result = make()
        except Exception as error:
            self._has_diverged |= isinstance(error, DivergedError)
            release_frames(error)
            self._undo()
            raise
        self._before_update = None
        self._steps += sum(fragment.steps for fragment in fragments)
        return result

    def _learn_and_encode(self, learn: _Learn, budget_bytes: float) -> UpdateResult:
        started = time.perf_counter()
        trained_on, result = learn()
        learned = time.perf_counter()
        state_pool = copy.copy(self._state_pool)
        samples = state_pool.renew(trained_on, result.rows)
        encoded, kls = self._encoder.encode(self.learner.module.actor.weights(), *samples, budget_bytes)
        self._state_pool = state_pool
        seconds = {"train_s": learned - started, "encode_s": time.perf_counter() - learned}
        return UpdateResult(encoded, result.metrics | kls._asdict() | seconds)

    def _learn(
        self, fragments: Sequence[Fragment], imitation: ImitationBatch | None, algorithm: Algorithm
    ) -> tuple[RolloutBatch, TrainResult]:
        """Does the warm start and the update, whichever are due. Returns the last batch and its result."""
        learner, demonstrations, metrics = self.learner, None, {}
        if imitation is not None:
            demonstrations = demonstration_batch(imitation.demonstrations, learner)
            if imitation.warm_start_steps:
                result = warm_start(learner, demonstrations, imitation.warm_start_steps)
                if not fragments:
                    return demonstrations, result
                metrics = result.metrics
        rollout = RolloutBatch(fragments, learner.spaces, learner.device)
        weight = imitation.weight if imitation else 0.0
        result = self._update(algorithm, learner, rollout, self._steps, demonstrations, weight)
        return rollout, result._replace(metrics=metrics | result.metrics)

    def _replay(
        self, new: Sequence[Fragment], rounds: Iterable[Sequence[Fragment]], imitation: ImitationBatch | None
    ) -> tuple[RolloutBatch, TrainResult]:
        """Returns the last round's batch and its result."""
        learner, metrics = self.learner, {}
        batch_of = partial(RolloutBatch, spaces=learner.spaces, device=learner.device)
        demonstrations = demonstration_batch(imitation.demonstrations, learner) if imitation else None
        if new:
            metrics = observe_new_play(learner, batch_of(new))
        for stored in rounds:
            rollout, new = batch_of([*new, *stored]), ()
            if self._has_diverged:
                rollout = batch_of(finite_fragments(learner, rollout) or rollout.fragments)
            weight = imitation.weight if imitation else 0.0
            result = self._update(replay_update, learner, rollout, self._steps, demonstrations, weight)
        return rollout, result._replace(metrics=metrics | result.metrics)

    def _update(self, algorithm: Algorithm, *arguments: Any) -> TrainResult:
        self._has_replayed = algorithm is replay_update
        if self._distributed is None:
            return algorithm(*arguments)
        with self._passing_turn():
            return self._distributed.update(self._heartbeat, algorithm, *arguments)

    def _before_forward_pass(self) -> None:
        if self.turns.is_over:
            with self._passing_turn():
                pass
        self._heartbeat()

    @contextlib.contextmanager
    def _passing_turn(self) -> Iterator[None]:
        """Keeps the random generators' states, so that an update is the same whatever runs in between."""
        device, numpy_state = self.learner.device, np.random.get_state()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            try:
                with self.turns.passed_on():
                    yield
            finally:
                np.random.set_state(numpy_state)

    def _heartbeat(self) -> None:
        self.last_progress_at = time.monotonic()
        if self._stopping:
            raise StoppingError


def _begin_stream(learner: Learner, *, untrained: bool) -> tuple[Model, FirstVersion]:
    """Makes version 0 of a new run, gives the learner its weights, and exports the graph for clients."""

    def comes_from_seed(name: str) -> bool:
        # A custom model's first weights may be pretrained or carefully chosen, so they are kept.
        return untrained and not (
            isinstance(actor.network.body, CustomActor) and name.startswith("network.body.")
        )

    actor, seed = learner.module.actor, hashlib.sha256(str(learner.seed).encode()).digest()[:16]
    lossless = learner.settings.stream.mode == "lossless"
    first = first_version(actor.weights(), seed, seeded=comes_from_seed, lossless=lossless)
    learner.set_actor_weights(first.weights)
    graph, spaces, shrunk = export_graph(actor), learner.spaces, None
    if spaces.image_sizes:
        graph, shrunk = take_full_size(graph, spaces), ShrunkModel(spaces.image_sizes, compress(graph))
    weights = first.replica.specs, seed
    full = spaces.full
    return Model(
        *full.descriptions, compress(graph), *weights, actor.memory_size, full.real_time, shrunk
    ), first


def _check_size(actor: Actor) -> None:
    weights = sum(tensor.numel() for tensor in actor.weights().values())
    if weights > MAX_WEIGHTS:
        reason = f"the model needs {weights:,} weights, past the limit of {MAX_WEIGHTS:,}"
        raise ModelError(f"{reason}: shrink the observation, or the model on the server")
    if actor.memory_size > MAX_MEMORY:
        reason = f"the memory needs {actor.memory_size:,} numbers, past the limit of {MAX_MEMORY:,}"
        raise ModelError(f"{reason}: shrink model.memory_size or model.memory_steps")
