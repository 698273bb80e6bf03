"""Starts the batchfit command, a C program that is installed inside this package."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from . import _core

_NAME = "batchfit.exe" if sys.platform == "win32" else "batchfit"
_NOT_BUILT = """\
batchfit: the command was left out, since jansson was missing when pip built the package.
The library works without it. On Debian or Ubuntu, run
  sudo apt-get install libjansson-dev
and repeat your pip install with --force-reinstall --no-cache-dir."""


def _become(program: Path) -> NoReturn:
    if sys.platform == "win32":
        # Its execv returns to the shell at once. Ctrl-C reaches the program by itself.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call([program, *sys.argv[1:]]))
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["batchfit", *sys.argv[1:]])


def main() -> NoReturn:
    # In an editable install, built files are beside the extension and not beside this one.
    program = Path(_core.__file__).parent / "bin" / _NAME
    if not program.exists():
        sys.exit(_NOT_BUILT)
    try:
        _become(program)
    except OSError as error:
        sys.exit(f"batchfit: cannot run {program}: {error.strerror}")
