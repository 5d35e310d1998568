"""A linear layer and a tanh that keep away from MKL where that is slow.

On a CPU, torch leaves both to Intel's MKL, which does not use AVX-512 on AMD's processors. There, oneDNN
multiplies matrices twice as fast, and torch's own sigmoid is seven times as fast as MKL's tanh. The results
differ only by rounding.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_MKL_IS_SLOW = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)
_MIN_ELEMENTS, _MIN_WEIGHTS = 1 << 14, 1 << 14
"""On less, the extra calls cost more than they save."""
_ROWS = 64
"""oneDNN compiles and keeps a kernel for each shape, so it gets only the usual sizes of a minibatch."""


class Linear(nn.Linear):
    """`nn.Linear`, through oneDNN where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            _avoids_mkl(input)
            and input.dim() == 2
            and len(input) % _ROWS == 0
            and self.weight.numel() >= _MIN_WEIGHTS
        ):
            return super().forward(input.to_mkldnn()).to_dense()
        return super().forward(input)


class Tanh(nn.Module):
    """`nn.Tanh`, by way of a sigmoid where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _TanhFromSigmoid.apply(input) if _avoids_mkl(input) else input.tanh()  # type: ignore[no-untyped-call]
        return output


class _TanhFromSigmoid(torch.autograd.Function):
    """tanh(x) = 2 sigmoid(2 x) - 1"""

    @staticmethod
    def forward(context: Any, input: Tensor) -> Tensor:
        half = (input + input).sigmoid_()
        context.save_for_backward(output := half.add_(half).sub_(1))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


def _avoids_mkl(input: Tensor) -> bool:
    """The ONNX exporter and the encoder's K-FAC both watch torch's calls, and must see the plain ones."""
    if not _MKL_IS_SLOW or torch.compiler.is_exporting() or torch.overrides.has_torch_function((input,)):
        return False
    return input.is_cpu and input.dtype == torch.float32 and input.numel() >= _MIN_ELEMENTS
