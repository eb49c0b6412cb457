"""The `atrous` command."""

import argparse
import sys
from collections.abc import Sequence

import atrous
from atrous._cli import info
from atrous._cli.bench import command as bench
from atrous._cli.check import command as check
from atrous._cli.export import command as export
from atrous._cli.options import UsageError

_COMMANDS = {"info": info, "bench": bench, "check": check, "export-model": export}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="atrous", description="Fused dilated residual blocks.")
    parser.add_argument("--version", action="version", version=f"atrous {atrous.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for a wrong result and 2 for a bad call."""
    args = build_parser().parse_args(argv)
    try:
        status: int = _COMMANDS[args.command].run(args)
    except (UsageError, OSError) as error:
        print(f"atrous {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
