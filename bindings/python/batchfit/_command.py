"""Starts the batchfit command, a C program that is installed inside this package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import _core

_NOT_BUILT = """\
batchfit: the command was left out, since jansson or pkg-config was missing when pip built the
package. The library works without it. On Debian or Ubuntu, run
  sudo apt-get install libjansson-dev pkg-config
and repeat your pip install with --force-reinstall --no-cache-dir."""


def main() -> NoReturn:
    # In an editable install, built files are beside the extension and not beside this one.
    program = Path(_core.__file__).parent / "bin" / "batchfit"
    if not program.exists():
        sys.exit(_NOT_BUILT)
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, ["batchfit", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"batchfit: cannot run {program}: {error.strerror}")
