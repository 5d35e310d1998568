"""Runs a user's own torch modules as the actor's body or the critic's. docs/models.md gives the contract."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Dict, Space, Tuple
from torch import Tensor, nn

from rl_server.training.model.bodies import BodyOutput, ModelError
from rl_server.training.model.preprocessor import InputLayout, Preprocessed
from rl_shared.spaces import fields
from rl_shared.spaces.description import Path, children
from rl_shared.spaces.layout import Leaf, Spaces, assemble, leaves

Factory = Callable[..., Any]
"""Makes a user's actor, or a pair of actor and critic, from the observation space and the action space."""

MIN_LOGIT = -1e4
"""A module may give padding a logit of minus infinity. It is raised to this, which keeps the entropy finite,
and stays far above the logit of a choice that the game's mask forbids."""


class UserModules(NamedTuple):
    """What the factory made. None stands for the built-in network."""

    actor: nn.Module | None = None
    critic: nn.Module | None = None


def make_modules(factory: Factory | None, spaces: Spaces, actor_space: Space[Any]) -> UserModules:
    """Calls the factory, with the whole observation space as `critic_space` if it has that parameter."""
    if factory is None:
        return UserModules()
    try:
        wants_whole = "critic_space" in inspect.signature(factory).parameters
        made = factory(
            actor_space, spaces.action, **({"critic_space": spaces.observation} if wants_whole else {})
        )
    except Exception as error:
        raise ModelError(f"model.custom raised {error!r}") from error
    match made:
        case nn.Module():
            return UserModules(made)
        case (nn.Module() | None as actor, nn.Module() | None as critic):
            return UserModules(actor, critic)
    raise ModelError(
        f"model.custom returned a {type(made).__name__}, not a torch.nn.Module or a pair of actor and critic"
    )


class Custom(nn.Module):
    """A body that wraps a user's module, and hands it observations in the structure of their space.

    The thread of its actor or critic owns it.
    """

    width: int
    """How many features it gives."""

    def __init__(self, module: nn.Module, space: Space[Any], layout: InputLayout, role: str) -> None:
        """`space` has the leaves of `layout`. `role` is "model" or "critic", for error messages."""
        super().__init__()
        self._space, self._layout, self._role = space, layout, role
        in_order = sorted(layout.leaves, key=lambda each: each[1])
        # A Tuple's parts move up where the critic's fields are left out, so a leaf's path may differ here.
        self._paths = {leaf: own.path for (leaf, _), own in zip(in_order, leaves(space, ""), strict=True)}
        raw = _raw_paths(module, space)
        self._raw = [(leaf, start) for leaf, start in in_order if self._paths[leaf] in raw]
        for index, (leaf, _) in enumerate(self._raw):
            first = np.array(getattr(leaf.space, "start", 0), np.int64)
            self.register_buffer(f"_first_value_{index}", torch.from_numpy(first), persistent=False)
        self.module = module.cpu().float().eval()
        self.train()

    def first_output(self, inputs: Preprocessed) -> Any:
        """Runs the module on example observations, and returns whatever it gives."""
        try:
            with torch.no_grad():
                output = self.module(self.observation(inputs))
        except Exception as error:
            raise self._failure(f"a batch of {len(inputs.observations)} observations", error) from error
        try:
            copy.deepcopy(self.module)
        except Exception as error:
            raise ModelError(f"the custom {self._role} cannot be copied: {error!r}") from error
        return output

    def check_on_device(self, inputs: Preprocessed) -> None:
        """Raises `ModelError` unless the forward and backward passes run where the module has been moved."""
        try:
            outputs = [each.sum() for each in self(inputs) if each is not None and each.requires_grad]
            if outputs:
                torch.autograd.grad(
                    outputs, [x for x in self.parameters() if x.requires_grad], allow_unused=True
                )
            # A module that keeps a tensor from a pass with gradients, as weight norm does, cannot be copied.
            with torch.no_grad():
                self(inputs)
        except Exception as error:
            raise self._failure(f"the training device, {inputs.observations.device}", error) from error

    def train(self, mode: bool = True) -> "Custom":
        """Keeps the user's module in evaluation mode.

        With dropout or batch statistics, the learner and the clients would compute different outputs.
        """
        for layer in self.module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass for these in evaluation mode.
                layer.dropout, layer.training = 0.0, mode
        return self

    def observation(self, inputs: Preprocessed) -> Any:
        """Returns the module's argument: a tensor [n, *shape] for each leaf, nested like the space."""
        # In an export, len() would fix the batch's size.
        layout, batch = self._layout, inputs.observations.shape[0]
        values = {
            x.leaf: x.to_space_shape(pixels) for x, pixels in zip(layout.images, inputs.images, strict=True)
        }
        for placed, columns in (layout.numbers, inputs.numbers), (layout.choices, inputs.choices):
            start = 0
            for leaf, _ in placed:
                values[leaf] = columns[:, start : start + leaf.size].reshape(batch, *leaf.shape)
                start += leaf.size
        for index, (leaf, start) in enumerate(self._raw):
            raw = inputs.observations[:, start : start + leaf.size].reshape(batch, *leaf.shape)
            if leaf.dtype.kind in "iu":
                raw = raw.long() + self.get_buffer(f"_first_value_{index}")
            values[leaf] = raw.bool() if leaf.dtype.kind == "b" else raw
        by_path = {self._paths[leaf]: value for leaf, value in values.items()}
        return assemble(self._space, lambda path: by_path[path].contiguous())

    def _failure(self, place: str, error: Exception) -> ModelError:
        message = f"the custom {self._role} failed on {place}: {error!r}"
        if re.search(r"(?i)\bdevices?\b|cuda", str(error)):
            message += (
                ". It must run on both the CPU and the GPU. In forward, make tensors with "
                "device=observation.device, and keep constant ones with register_buffer"
            )
        return ModelError(message)


class CustomActor(Custom):
    """A user's actor, which gives features, the logits of some parts of the action, or both."""

    def __init__(
        self,
        module: nn.Module,
        space: Space[Any],
        layout: InputLayout,
        spaces: Spaces,
        examples: Preprocessed,
    ) -> None:
        super().__init__(module, space, layout, "model")
        self._action_space, batch = spaces.action, len(examples.observations)
        output = self.first_output(examples)
        is_dict = isinstance(output, Mapping) and output and output.keys() <= {"features", "logits"}
        features, logits = (output.get("features"), output.get("logits")) if is_dict else (output, None)
        if not (features is None and logits is not None) and not _has_shape(features, batch, None):
            raise ModelError(
                "the custom model must return features [batch, n], or a dict with 'features' or 'logits', "
                f"but for {batch} it returned {_described(features)}"
            )
        self.width = 0 if features is None else features.shape[1]
        columns = []
        for path, part, name in _logit_parts(spaces.action, logits, (), "logits"):
            columns += (own := _output_columns(spaces, path))
            if not (isinstance(part, Tensor) and part.shape[:1] == (batch,) and part[0].numel() == len(own)):
                raise ModelError(
                    f"the custom model's {name} must be [batch, {len(own)}], "
                    f"but for {batch} it is {_described(part)}"
                )
        self.logit_columns: list[int] = columns
        """Where each of its logits belongs among the logits and means of the action distribution."""

    def forward(self, inputs: Preprocessed) -> BodyOutput:
        output = self.module(self.observation(inputs))
        if not isinstance(output, Mapping):
            return BodyOutput(output)
        batch, features = inputs.observations.shape[0], output.get("features")
        parts = _logit_parts(self._action_space, output.get("logits"), (), "")
        logits = [part.reshape(batch, -1) for _, part, _ in parts]
        return BodyOutput(
            inputs.observations[:, :0] if features is None else features,
            torch.cat(logits, dim=1).clamp(min=MIN_LOGIT) if logits else None,
        )


class CustomCritic(Custom):
    """A user's critic, which gives features [n, width], or values as a single feature."""

    def __init__(
        self, module: nn.Module, space: Space[Any], layout: InputLayout, examples: Preprocessed
    ) -> None:
        super().__init__(module, space, layout, "critic")
        output, batch = self.first_output(examples), len(examples.observations)
        if not (_has_shape(output, batch) or _has_shape(output, batch, None)):
            raise ModelError(
                f"the custom critic must return values [batch] or features [batch, n], but for {batch} it "
                f"returned {_described(output)}"
            )
        self.width = output[0].numel()

    def forward(self, inputs: Preprocessed, *extra: Tensor) -> BodyOutput:
        features = self.module(self.observation(inputs)).reshape(len(inputs.observations), -1)
        return BodyOutput(torch.cat([features, *extra], dim=1))


def _raw_paths(module: nn.Module, space: Space[Any]) -> frozenset[Path]:
    """Returns the fields that the module's `raw_fields` attribute names. True names all of them."""
    names = getattr(module, "raw_fields", None)
    if names is None or names is False:
        return frozenset()
    if names is True:
        return frozenset(leaf.path for leaf in leaves(space, ""))
    names = [names] if isinstance(names, str | int) else names
    return fields.find(space, [str(name) for name in names], "the custom model's raw_fields")


def _logit_parts(space: Space[Any], given: Any, path: Path, name: str) -> Iterator[tuple[Path, Any, str]]:
    """Yields the path, tensor and name of each part of the action that has logits in `given`.

    A list for a MultiDiscrete has one item for each of its branches, whose index ends the path.
    """
    if isinstance(space, Dict) and isinstance(given, Mapping):
        if unknown := [key for key in given if key not in space.spaces]:
            raise ModelError(f"the custom model's {name} has the key {unknown[0]!r}, which the action lacks")
        for key, part, part_name in children(space, name):
            yield from _logit_parts(part, given.get(key), (*path, key), part_name)
    elif isinstance(given, list | tuple) and not isinstance(space, Dict):
        count = len(space.spaces) if isinstance(space, Tuple) else Leaf(space, path, name).size
        if len(given) != count:
            raise ModelError(f"the custom model's {name} has {len(given)} parts, but the action has {count}")
        for index, item in enumerate(given):
            part = space[index] if isinstance(space, Tuple) else Dict()
            yield from _logit_parts(part, item, (*path, index), f"{name}[{index}]")
    elif given is not None:
        yield path, given, name


def _output_columns(spaces: Spaces, path: Path) -> list[int]:
    """Returns the indices, among the logits and then the means, of the part of the action at `path`."""
    columns, start = list[int](), 0
    for leaf in sorted(spaces.actions.leaves, key=lambda leaf: leaf.is_box):
        for element, width in enumerate([1] * leaf.size if leaf.is_box else leaf.counts.tolist()):
            if (*leaf.path, element)[: len(path)] == path:
                columns += range(start, start + width)
            start += width
    return columns


def _has_shape(value: object, *shape: int | None) -> bool:
    """Whether `value` is a tensor of this shape, in which None stands for any length."""
    if not (isinstance(value, Tensor) and value.dim() == len(shape)):
        return False
    return all(wanted in (None, length) for wanted, length in zip(shape, value.shape, strict=True))


def _described(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
