from django.apps import AppConfig


class MillpondConfig(AppConfig):
    name = "millpond.django"
    label = "millpond"
