"""`anyattn run`: starts an unchanged program with the router on and `flash_attn` served by the shim."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from anyattn.core.errors import PlatformError
from anyattn.platforms.selection import launch_environment

_USAGE = """usage: anyattn run script.py [arguments ...]
       anyattn run -m module [arguments ...]
       anyattn run command [arguments ...]      such as torchrun, accelerate or ray

Runs the program with torch's scaled_dot_product_attention routed to anyattn and with `import flash_attn` served by
anyattn's shim, in its child processes too. Arguments and the exit status pass through untouched."""

_STARTUP = str(Path(__file__).resolve().parent / "startup")


def main(arguments: list[str]) -> int:
    """Where the system can, the program replaces this process, so that signals reach it and this never returns."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    try:
        command, environment = _command(arguments), _environment()
    except (PlatformError, ValueError) as error:
        print(f"anyattn run: {error}", file=sys.stderr)
        return 2
    if os.name == "posix":
        os.execve(command[0], command, environment)
    with subprocess.Popen(command, env=environment) as program:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl-C to the program too
        return program.wait()


def _command(arguments: list[str]) -> list[str]:
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not arguments:
        raise ValueError(f"name a program\n{_USAGE}")
    _check_options(arguments)
    first = arguments[0]
    if not first.endswith(".py") and (found := _executable(first)):
        return [found, *arguments[1:]]
    return [sys.executable, *arguments]


def _executable(name: str) -> str | None:
    """A command of this Python's environment, activated or not, or else of PATH. A bare local name is a script."""
    if not os.path.dirname(name) and os.path.exists(name):
        return None
    return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)


def _check_options(arguments: list[str]) -> None:
    """Python's own options may come first, except those under which the program would run without anyattn."""
    for previous, option in zip(["", *arguments], arguments):
        if previous in ("-W", "-X"):
            continue
        if re.match(r"-[^-cmWX]*[EIS]", option):
            raise ValueError(f"Python's option {option} would keep anyattn from loading: drop -E, -I and -S")
        if not option.startswith("-") or re.match(r"-[^-WX]*[cm]", option):
            return


def _environment() -> dict[str, str]:
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != _STARTUP]
    path = os.pathsep.join([_STARTUP, *(others if os.environ.get("PYTHONPATH") else [])])
    return {**os.environ, **launch_environment(), "PYTHONPATH": path}
