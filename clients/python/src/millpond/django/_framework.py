"""Django's Tasks framework, which before Django 6 is the package `django-tasks`."""

from typing import TYPE_CHECKING

import django

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django import tasks
    from django.tasks import base, exceptions, signals
    from django.tasks.backends.base import BaseTaskBackend
    from django.utils.json import normalize_json
else:
    import django_tasks as tasks
    from django_tasks import base, exceptions, signals
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.utils import normalize_json

__all__ = ["BaseTaskBackend", "base", "exceptions", "normalize_json", "signals", "tasks"]
