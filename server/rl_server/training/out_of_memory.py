"""Turns a failed allocation, whichever library reports it, into one error that says what to change."""

import contextlib
import re
import traceback
from collections.abc import Iterator

from rl_server.training.interface import OutOfMemoryError

# Most libraries raise a plain RuntimeError, and an error from a learner process arrives as text.
_FAILED_ALLOCATION = re.compile(
    r"MemoryError"  # Python's, numpy's, torch's for a GPU, and Ray's.
    r"|ObjectStoreFullError"  # Ray.
    r"|(can't|Cannot) allocate memory"  # torch's CPU allocator, and the kernel.
    r"|CUDA (driver )?error: out of memory|STATUS_ALLOC_FAILED"  # CUDA and its libraries.
    r"|std::bad_alloc|could not create a primitive$"  # C++, and oneDNN's convolutions.
)
_ADVICE = (
    "Lower train.batch_size or train.minibatch_size, shrink the observations or the model (model.hidden), "
    "or give the server more memory"
)


@contextlib.contextmanager
def naming_settings() -> Iterator[None]:
    """Raises `OutOfMemoryError` in place of any error that a failed allocation caused."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except Exception as error:
        for each in reversed(_causes(error)):
            summary = f"{type(each).__name__}: {str(each).strip().partition(chr(10))[0]}".removesuffix(": ")
            if _FAILED_ALLOCATION.search(summary):
                release_frames(error)
                raise OutOfMemoryError(f"training ran out of memory ({summary[:250]}). {_ADVICE}") from error
        raise


def release_frames(error: BaseException) -> None:
    """Frees the local variables that an error's traceback holds, such as a batch and its activations."""
    for each in _causes(error):
        traceback.clear_frames(each.__traceback__)


def _causes(error: BaseException) -> list[BaseException]:
    """Returns the error, then the one that it was raised from, and so on."""
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]
