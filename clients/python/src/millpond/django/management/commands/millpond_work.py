import sys
from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ...._worker.options import WorkOptions, add_flags
from ...._worker.supervisor import work
from ..._backend import Backend
from ..._framework import tasks


class Command(BaseCommand):
    help = "Runs the tasks of a millpond backend, until SIGTERM or Ctrl-C."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--backend", default="default", help="its key in TASKS (default)")
        add_flags(parser)

    def handle(self, *_: object, backend: str, **flags: Any) -> None:
        if backend not in tasks.task_backends or not isinstance(
            tasks.task_backends[backend], Backend
        ):
            raise CommandError(f'set TASKS["{backend}"]["BACKEND"] to "millpond.django.Backend"')
        sys.exit(work(WorkOptions.from_flags(f"millpond.django._apps_by_alias:{backend}", flags)))
