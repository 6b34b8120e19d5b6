"""`anyattn run`: starts an unchanged program on anyattn. `startup/` does the work in each of its processes."""

import ast
import errno
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from anyattn.core.errors import PlatformError
from anyattn.platforms.selection import launch_environment

_USAGE = """usage: anyattn run [options] script.py [arguments ...]
       anyattn run [options] -m module [arguments ...]
       anyattn run [options] command [arguments ...]      such as torchrun, accelerate or ray

Runs the program, and its child processes, with torch's attention functions routed to anyattn and with
`import flash_attn` served by anyattn's shim. Arguments and the exit status pass through untouched.

options:
  --unpad            make every transformers model that the program loads skip its padding
  --share-prefixes   as --unpad, and rows that begin alike compute that beginning once
  --xformers         serve `import xformers` by anyattn's shim too"""

_OPTIONS = ("--unpad", "--share-prefixes", "--xformers")
_PYTHONS_LONG_OPTIONS = ("--", "--version", "--help", "--check-hash-based-pycs")
_STARTUP = str(Path(__file__).resolve().parent / "startup")


def main(arguments: list[str]) -> int:
    """Where the system can, the program replaces this process, so that signals reach it and this never returns."""
    options = list(itertools.takewhile(lambda word: _spelled(word) in _OPTIONS, arguments))
    arguments = arguments[len(options) :]
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    try:
        return _start(_command(arguments), _environment(*options))
    except (PlatformError, ValueError) as error:
        print(f"anyattn run: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        cause = "the interpreter on its first line does not exist" if error.errno == errno.ENOENT else error.strerror
        print(f"anyattn run: cannot start {error.filename or arguments[0]}: {cause}", file=sys.stderr)
        return 126  # as a shell does


def _spelled(option: str) -> str:
    return option.lower().replace("_", "-")


def _start(command: list[str], environment: dict[str, str]) -> int:
    if os.name == "posix":
        os.execve(command[0], command, environment)
    with subprocess.Popen(command, env=environment) as program:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl-C to the program too
        return program.wait()


def _command(arguments: list[str]) -> list[str]:
    if arguments and arguments[0].startswith("--") and arguments[0] not in _PYTHONS_LONG_OPTIONS:
        raise ValueError(f"there is no option {arguments[0]}; the options are {', '.join(_OPTIONS)}")
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not arguments:
        raise ValueError(f"name a program\n{_USAGE}")
    first, rest = arguments[0], arguments[1:]
    found = None if first.endswith(".py") else _executable(first)
    if found:
        command = [*_interpreter(found), found, *rest]
    else:
        command = [_shell() if first.endswith(".sh") else sys.executable, *arguments]
    # A launcher such as env, srun or uv may come before Python.
    for index, word in enumerate(itertools.takewhile(lambda word: not word.endswith(".py"), command)):
        if word == sys.executable or re.fullmatch(r"python[\d.]*[tw]?(\.exe)?", os.path.basename(word).lower()):
            _check_options(command[index + 1 :])
            break
    return command


def _interpreter(executable: str) -> list[str]:
    """Nothing for a file that the system can start. A script with no `#!` line is Python if it parses, else shell."""
    if os.name != "posix" or not os.access(executable, os.R_OK):
        return []
    with open(executable, "rb") as file:
        start = file.read(256)
        if start.startswith(b"#!") or b"\0" in start:
            return []
        source = start + file.read()
    try:
        ast.parse(source)
    except (SyntaxError, ValueError):
        return [_shell()]
    return [_shell() if executable.endswith(".sh") else sys.executable]


def _shell() -> str:
    return shutil.which("bash") or "/bin/sh"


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


def _environment(*options: str) -> dict[str, str]:
    """A run inside another keeps the outer one's options."""
    chosen = {*os.environ.get("ANYATTN_RUN", "").split(","), *(_spelled(option).lstrip("-") for option in options)}
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != _STARTUP]
    path = os.pathsep.join([_STARTUP, *(others if os.environ.get("PYTHONPATH") else [])])
    return {**os.environ, **launch_environment(), "PYTHONPATH": path, "ANYATTN_RUN": ",".join(sorted(chosen - {""}))}
