"""What a worker's runner loads for Django. Each attribute is the app of the backend of that alias."""

import django

from .._app import App
from ._backend import Backend
from ._framework import tasks


def __getattr__(alias: str) -> App:
    if alias.startswith("__"):
        raise AttributeError(alias)
    django.setup()
    backend = tasks.task_backends[alias]
    assert isinstance(backend, Backend), "the management command has checked the backend"
    return backend.app
