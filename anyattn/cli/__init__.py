"""The `anyattn` command. Each subcommand is a module with `main(arguments) -> exit status`."""

import argparse
import importlib
import sys

_COMMANDS = {
    "doctor": "report the platform and test each backend",
    "bench": "time anyattn beside the installed peers",
    "tune": "measure this device, and save the fastest routes and tiles",
    "run": "run an unchanged program on anyattn",
}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="anyattn")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    return importlib.import_module(f"anyattn.cli.{command}").main(arguments[1:])
