"""A backend for Django's Tasks framework.

INSTALLED_APPS = [..., "millpond.django"]
TASKS = {"default": {"BACKEND": "millpond.django.Backend"}}

`python manage.py millpond_work` runs the tasks.
"""

from ._backend import Backend

__all__ = ["Backend"]
