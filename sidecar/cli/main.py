"""Parses the command line. A command is imported only when it runs: imports cost every pod memory."""

import argparse
import gc
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from textwrap import indent
from typing import NoReturn

from sidecar import __version__
from sidecar.cli.usage import ARGUMENTS, COMMANDS, OVERVIEW
from sidecar.config.errors import ConfigError, closest

EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130

_SERVERS = ("run", "demo")


class CommandError(Exception):
    """One line for the user."""

    def __init__(self, message: str, status: int = EXIT_USAGE) -> None:
        super().__init__(message)
        self.status = status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"{self.format_usage()}{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        "sidecar", None, "A proxy that gives every request a deadline.", OVERVIEW, formatter_class=layout
    )
    parser.add_argument("--version", action="version", version=f"deadline-sidecar {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", title="commands")
    for name, (summary, arguments, details, examples) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.\n{details}",
            epilog=f"examples:{indent(examples, '  ')}",
            formatter_class=layout,
        )
        for argument in arguments.split():
            command.add_argument(*argument.rpartition("=")[2].split(","), **ARGUMENTS[argument])
    return parser, dict(commands.choices)


def _did_you_mean(word: str, known: Sequence[str]) -> str:
    return f": did you mean {close}?" if (close := closest(word, known)) else ""


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words:
        parser.exit(EXIT_USAGE, parser.format_help())
    name = words[0]
    if name.startswith("-"):
        parser.parse_args([name])  # help, the version, or a mistake
    if name not in commands:
        parser.error(f"there is no command {name!r}{_did_you_mean(name, list(commands))}")
    arguments, unknown = commands[name].parse_known_intermixed_args(
        words[1:], argparse.Namespace(command=name)
    )
    for word in unknown:
        flags = [flag for flag in re.split("[ ,=]", COMMANDS[name].arguments) if flag.startswith("--")]
        hint = _did_you_mean(word.partition("=")[0], flags)
        if not word.startswith("-"):
            hint = next(
                (f": did you mean {flag} {word}?" for flag in flags if flag in ("--config", "--openapi")), ""
            )
        commands[name].error(f"{word!r} was not expected{hint}")
    return arguments


def main() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # as a config must be
    arguments = parse_arguments(sys.argv[1:])
    if arguments.command in _SERVERS:
        os._exit(_execute(arguments))  # an orderly exit would wait for a thread that is stuck in a lookup
    gc.disable()  # a short life needs none, and on a large file it doubles the time
    return _execute(arguments)


def _execute(arguments: argparse.Namespace) -> int:
    try:
        return int(import_module(f"sidecar.cli.{arguments.command}").execute(arguments))
    except ConfigError as error:
        print(error, file=sys.stderr)
        return EXIT_USAGE
    except CommandError as error:
        print(f"sidecar {arguments.command}: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
