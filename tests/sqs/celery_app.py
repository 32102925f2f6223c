"""A Celery app with the manual's settings. Its tasks write what they do to the file LOG."""

import os
import re

from celery import Celery

from tests.servers import ROOT

app = Celery("shop")
[settings] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sqs.md").read_text(), re.DOTALL)
exec(settings.replace("1337", os.environ["PORT"]))  # noqa: S102 (the manual is tested as it is)
# A job whose delivery dies with the server comes again after this long.
app.conf.broker_transport_options["visibility_timeout"] = 10


def note(line):
    with open(os.environ["LOG"], "a") as log:
        print(line, file=log)


@app.task(name="plain")
def plain(name):
    note(name)


@app.task(name="flaky", bind=True)
def flaky(self, name):
    note(f"{name} try {self.request.retries}")
    if self.request.retries < 2:
        raise self.retry(countdown=2)
