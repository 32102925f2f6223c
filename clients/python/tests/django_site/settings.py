import os
from urllib.parse import urlsplit

_url = urlsplit(os.environ["DATABASE"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "CONN_MAX_AGE": None,
        "HOST": _url.hostname,
        "PORT": _url.port,
        "USER": _url.username,
        "NAME": _url.path[1:],
    }
}
INSTALLED_APPS = ["millpond.django", "shop"]
TASKS = {
    "default": {
        "BACKEND": "millpond.django.Backend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {"DATABASE": "default", "MAX_ATTEMPTS": 2, "BACKOFF": (0, 0)},
    },
    "direct": {"BACKEND": "millpond.django.Backend", "QUEUES": []},
}
