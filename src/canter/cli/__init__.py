"""Commands and terminal output. Each command imports what it needs as it runs, so that `--help` is quick."""

import errno
import gc
import os
import sys

from canter.cli.terminal import harmless, prepare_streams
from canter.errors import CanterError

INTERRUPTED = 130  # what a shell reports after Ctrl-C


def main() -> None:
    # Start-up makes many objects and no garbage, and NumPy's own threads would only spin on the cores that we need.
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from canter.cli.app import app

        prepare_streams()
        app(prog_name="canter", windows_expand_args=False)  # which would take a prompt or a regex for a file pattern
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (CanterError, OSError, MemoryError) as error:
        if isinstance(error, OSError):  # or Python would try the unwritten output again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        message = harmless(str(error)) or "out of memory"  # it may quote a model's file
        sys.exit(1 if _is_closed_pipe(error) else f"canter: {message}")


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls a write to one an invalid argument."""
    codes = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)
    return isinstance(error, OSError) and error.errno in codes and error.filename is None
