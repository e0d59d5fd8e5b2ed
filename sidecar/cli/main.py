"""Parses the command line. A command is imported only when it runs: imports cost every pod memory."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from sidecar import __version__
from sidecar.config.errors import ConfigError

EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130

_FLAGS = {
    "config": ("FILE", "the YAML config"),
    "upstream": ("URL", "the service: http://host:port, https://host:port or unix:/path"),
    "listen": ("ADDR", "where callers connect: a port or host:port (default 8800)"),
    "admin": ("ADDR", "where probes and metrics are served (default 8802)"),
    "timeout": ("DURATION", "the limit of requests that match no route (default 30s)"),
}
_COMMANDS = {
    "run": ("serve", ["config", "upstream", "listen", "admin", "timeout"]),
    "demo": ("run the proxy before a built-in service, and print requests to try", ["listen", "admin"]),
    "check": ("find the mistakes in config files", ["upstream"]),
    "schema": ("print the config's JSON Schema", []),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sidecar", description="A proxy that gives every request a deadline."
    )
    parser.add_argument("--version", action="version", version=f"deadline-sidecar {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, flags) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        for flag in flags:
            metavar, text = _FLAGS[flag]
            command.add_argument(f"--{flag}", metavar=metavar, help=text)
    commands.choices["check"].add_argument("files", nargs="+", metavar="FILE")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(import_module(f"sidecar.cli.{arguments.command}").execute(arguments))
    except ConfigError as error:
        print(error, file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
