"""The COM apartment and message pump that Windows requires of a thread that calls COM objects.

On other systems these functions do nothing.
"""

import sys

if sys.platform == "win32":
    import ctypes
    import time
    from ctypes import wintypes

    # These are private handles, because those in ctypes.windll share their argument types with the game.
    _ole32, _user32 = ctypes.WinDLL("ole32"), ctypes.WinDLL("user32")
    _SINGLE_THREADED_APARTMENT = 2
    _RPC_E_CHANGED_MODE = -0x7FFEFEFA
    _REMOVE_MESSAGE = 1
    _MAX_PUMP_S = 0.05
    """The time limit of one `pump`. Messages may arrive faster than they are handled, and starve the game."""

    def initialise() -> None:
        """Puts this thread in a single-threaded apartment, unless it is in an apartment already."""
        result = _ole32.CoInitializeEx(None, _SINGLE_THREADED_APARTMENT)
        if result < 0 and result != _RPC_E_CHANGED_MODE:
            raise ctypes.WinError(result)

    def pump() -> None:
        """Handles this thread's window messages. A program that sends a COM event blocks until then."""
        message = ctypes.byref(wintypes.MSG())
        deadline = time.perf_counter() + _MAX_PUMP_S
        while time.perf_counter() < deadline and _user32.PeekMessageW(message, None, 0, 0, _REMOVE_MESSAGE):
            _user32.TranslateMessage(message)
            _user32.DispatchMessageW(message)

else:

    def initialise() -> None:
        pass

    def pump() -> None:
        pass
