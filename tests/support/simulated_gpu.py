"""A pytest plugin that gives torch a second device. It computes on the CPU, and follows CUDA's rules.

    pytest -p tests.support.simulated_gpu tests/server/training/test_second_device.py

It shows whether every tensor is where it must be. It says nothing of CUDA's speed, memory or rounding.
A backend cannot be removed from torch, or added after the first backward pass, so it needs its own process.
"""

import functools

import torch
from torch import nn
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

SIMULATED = "simulated"
aten = torch.ops.aten
_kernels = torch.library.Library("aten", "IMPL")

_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_CPU_SCALARS = {aten.fill_, aten.masked_fill_, aten.index_fill, aten.index_fill_, *_TAKE_CPU_INDICES}
"""So do all elementwise operations."""


class SimulatedTensor(torch.Tensor):
    """A tensor on the simulated device. Its numbers are in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=torch.device(SIMULATED, 0), **layout
        )
        tensor._values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        return _compute(operation, *arguments, **(keywords or {}))

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self._values_on_cpu.tolist()

    def __repr__(self):
        return f"SimulatedTensor({self._values_on_cpu})"


def _compute(operation, *arguments, **keywords):
    _refuse_what_cuda_refuses(operation, arguments, keywords)
    destination = keywords.get("device")
    if destination is not None:
        keywords["device"] = torch.device("cpu")
    leaves, structure = pytree.tree_flatten((arguments, keywords))
    unwrapped = [getattr(leaf, "_values_on_cpu", leaf) for leaf in leaves]
    arguments, keywords = pytree.tree_unflatten(unwrapped, structure)
    results = operation(*arguments, **keywords)
    if destination is not None and destination.type == "cpu":
        return results
    if not operation._schema.is_mutable:
        return pytree.tree_map_only(torch.Tensor, SimulatedTensor, results)
    # An operation in place returns the very tensor that it was given.
    given = {id(values): leaf for values, leaf in zip(unwrapped, leaves, strict=True)}
    return pytree.tree_map_only(torch.Tensor, lambda values: _changed(given[id(values)], values), results)


def _changed(tensor, values):
    if tensor.shape != values.shape:
        raise NotImplementedError("the simulated device cannot change a shape in place, though CUDA can")
    return tensor


def _refuse_what_cuda_refuses(operation, arguments, keywords):
    if keywords.get("generator") is not None:
        raise RuntimeError(f"Expected a '{SIMULATED}' device type for generator but found 'cpu'")
    family = operation.overloadpacket
    if family is aten.copy_:
        return
    if family in _TAKE_CPU_INDICES:
        arguments = arguments[0], *arguments[2:]
    takes_scalars = family in _TAKE_CPU_SCALARS or torch.Tag.pointwise in operation.tags
    is_written_or_indexed = operation._schema.is_mutable or family in _TAKE_CPU_INDICES
    for leaf in pytree.tree_leaves((arguments, keywords)):
        on_cpu = isinstance(leaf, torch.Tensor) and not isinstance(leaf, SimulatedTensor)
        if on_cpu and (leaf.dim() or not takes_scalars or (is_written_or_indexed and leaf is arguments[0])):
            found = f"but {operation} found at least two devices, {SIMULATED}:0 and cpu"
            raise RuntimeError(f"Expected all tensors to be on the same device, {found}")


def _move_in_place(module, convert, recurse=True, apply=nn.Module._apply):
    """A parameter that moves to or from CUDA stays the same object, so that tied weights stay tied."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    moves = any(convert(each.detach()).device != each.device for each in module.parameters(recurse=False))
    torch.__future__.set_swap_module_params_on_conversion(moves)
    try:
        return apply(module, convert, recurse)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


def pytest_configure():
    _setup_privateuseone_for_python_backend(SIMULATED)
    nn.Module._apply = _move_in_place
    # These get no simulated tensor, or get it where torch does not ask the tensor's class.
    for operation in (
        *(aten.empty.memory_format, aten.empty_strided.default, aten._local_scalar_dense.default),
        *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default, aten.eye.m),
    ):
        _kernels.impl(operation, functools.partial(_compute, operation), "PrivateUse1")
    _kernels.impl(
        aten._copy_from.default,
        lambda source, to, *_: _compute(aten.copy_.default, to, source),
        "PrivateUse1",
    )
    # On any accelerator, torch expects fused kernels for these, which the CPU lacks.
    for operation in (aten.gru.input, aten.lstm.input):
        _kernels.impl(operation, decomposition_table[operation], "AutogradPrivateUse1")
