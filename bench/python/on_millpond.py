"""The benchmark's tasks on millpond, with default settings."""

import millpond

app = millpond.App()


@app.task
def empty(text: str) -> None:
    pass


@app.task
async def empty_async(text: str) -> None:
    pass


@app.task
def length(text: str) -> int:
    return len(text)


def unfinished() -> int:
    counts = app.client.queue("default")["counts"]
    return counts["ready"] + counts["leased"] + counts["scheduled"]
