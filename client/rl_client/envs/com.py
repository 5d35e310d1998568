"""What Windows asks of a thread that calls COM objects. On other systems, nothing."""

import sys

if sys.platform == "win32":
    import ctypes
    import time
    from ctypes import wintypes

    # Handles of our own, since those in ctypes.windll share their argument types with the game.
    _ole32, _user32 = ctypes.WinDLL("ole32"), ctypes.WinDLL("user32")
    _SINGLE_THREADED_APARTMENT = 2
    _ALREADY_IN_ANOTHER_KIND = -0x7FFEFEFA
    _REMOVE_MESSAGE = 1
    _PUMP_S = 0.05
    """Messages may come faster than they are handled, and the game must still get its turn."""

    def initialise() -> None:
        """Puts this thread in a single-threaded apartment, unless it is in an apartment already."""
        result = _ole32.CoInitializeEx(None, _SINGLE_THREADED_APARTMENT)
        if result < 0 and result != _ALREADY_IN_ANOTHER_KIND:
            raise ctypes.WinError(result)

    def pump() -> None:
        """Handles this thread's window messages. A program that sends it an event is blocked until then."""
        message = ctypes.byref(wintypes.MSG())
        deadline = time.perf_counter() + _PUMP_S
        while time.perf_counter() < deadline and _user32.PeekMessageW(message, None, 0, 0, _REMOVE_MESSAGE):
            _user32.TranslateMessage(message)
            _user32.DispatchMessageW(message)

else:

    def initialise() -> None:
        pass

    def pump() -> None:
        pass
