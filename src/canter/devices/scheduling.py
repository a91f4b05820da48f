"""What a worker's thread asks of the system's scheduler."""

import ctypes
import sys

_THREAD_POWER_THROTTLING = 3  # in Windows' THREAD_INFORMATION_CLASS
_CURRENT_THREAD = -2  # the handle by which any thread names itself


def yield_function() -> int:
    """The address of the system's function that offers a thread's core to other threads. It takes no arguments."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    elif sys.platform == "darwin":
        # There `sched_yield` drops the thread to the lowest priority, for up to a time slice. This only yields.
        function = ctypes.CDLL(None).swtch
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def forbid_throttling() -> None:
    """Windows 11 slows threads that it takes for background work, and crowds them onto a few cores.

    This exempts the calling thread. An older Windows refuses the request, and has no need of it.
    """
    if sys.platform == "win32":
        version, execution_speed, switched_off = 1, 1, 0
        state = (ctypes.c_uint32 * 3)(version, execution_speed, switched_off)  # THREAD_POWER_THROTTLING_STATE
        thread = ctypes.c_void_p(_CURRENT_THREAD)
        ctypes.windll.kernel32.SetThreadInformation(thread, _THREAD_POWER_THROTTLING, state, ctypes.sizeof(state))
