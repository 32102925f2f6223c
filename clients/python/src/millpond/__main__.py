"""The command line: `python -m millpond work MODULE:APP`."""

import argparse
import sys

from . import _schedules
from ._errors import Error
from ._steps import run
from ._worker import set_up_logging
from ._worker.loading import describe, load_app
from ._worker.options import WorkOptions, add_flags
from ._worker.supervisor import work


def _target(text: str) -> str:
    module, _, attribute = text.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a module and its app, as in shop.tasks:app"
        )
    return f"{module}:{attribute or 'app'}"


def _apply_schedules(target: str) -> int:
    set_up_logging("INFO")
    app = load_app(target)
    description = describe(app)
    try:
        run(_schedules.apply(app._server, target, description["queues"], description["schedules"]))
    except Error as error:
        sys.exit(f"millpond: {error}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m millpond")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in [
        ("work", "run an app's jobs"),
        ("schedule", "set an app's schedules on the server, as a worker does when it starts"),
    ]:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument(
            "app", type=_target, metavar="MODULE:APP", help="such as shop.tasks:app"
        )
    add_flags(commands.choices["work"])
    flags = parser.parse_args()
    if flags.command == "schedule":
        return _apply_schedules(flags.app)
    return work(WorkOptions.from_flags(flags.app, vars(flags)))


if __name__ == "__main__":
    sys.exit(main())
