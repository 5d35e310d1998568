"""Which Pythons the server runs on, and which build of torch fits a GPU.

`make` uses this before anything is installed, so it needs only the standard library, of Python 3.6 or later.
"""

import sys
import sysconfig

# Ray has wheels for these. The markers of the `server` extra in pyproject.toml must agree.
OLDEST_PYTHON, NEWEST_PYTHON = (3, 10), (3, 14)

CPU_BUILD, CUDA_12_BUILD, CUDA_13_BUILD = "cpu", "cu126", "cu130"


def for_card(capability: "tuple[int, int]", *, driver_has_cuda_13: bool = True) -> str:
    """Returns the build of torch for an NVIDIA card of that compute capability.

    The CUDA 12.6 build has code for 5.0 to 9.0. CUDA 13 starts at 7.5, so it lacks the GTX 10xx and the V100.
    """
    if capability < (5, 0):
        return CPU_BUILD
    if capability < (7, 5) or (capability < (10, 0) and not driver_has_cuda_13):
        return CUDA_12_BUILD
    return CUDA_13_BUILD


def torch_index(build: str) -> str:
    """Returns the address of the package index from which PyTorch serves that build."""
    return f"https://download.pytorch.org/whl/{build}"


def python_problem() -> "str | None":
    """Returns why the server cannot be installed in the running Python, or None if it can."""
    this = "Python {}.{}".format(*sys.version_info)
    if sys.implementation.name != "cpython":
        this = f"{this} from {sys.implementation.name}"
    elif sysconfig.get_config_var("Py_GIL_DISABLED"):
        this = f"the free-threaded build of {this}"
    elif OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        return None
    *older, newest = (f"3.{minor}" for minor in range(OLDEST_PYTHON[1], NEWEST_PYTHON[1] + 1))
    working = f"{', '.join(older)} or {newest}"
    return f"rl-server needs standard Python {working}, because Ray has no wheel for {this}"
