"""Where to train. torch is asked, not Ray, which counts GPUs its own way and falls back in silence."""

import os

import torch

from rl_shared.errors import InputError


def choose_device(wanted: str) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "auto":
        return torch.device("cpu")
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA; install a CUDA build"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        cause = "CUDA_VISIBLE_DEVICES is empty, which hides every GPU"
    else:
        cause = "torch finds no usable GPU; check that nvidia-smi works here"
    raise InputError(f"the device is set to cuda, but {cause}")


def limit_threads(threads: int | None) -> None:
    # On small networks torch's threads mostly spin, and they would starve the gateway and any local game.
    torch.set_num_threads(threads or max(1, min(4, (os.cpu_count() or 1) // 2)))
