"""The reads that the clients share with jobs and bundles."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import urlencode

from ._codec import codec_for
from ._replies import BundleCounts, Member, Message, read_message
from ._server import Server, path
from ._steps import Steps

_PAGE = 1000


def listing(
    server: Server, route: str, member: str, most: int | None = None, /, **query: object
) -> Steps[list[Any]]:
    """Returns the first `most` items under `member` in the pages of a route, or all of them."""
    items: list[Any] = []
    while most is None or len(items) < most:
        query["limit"] = _PAGE if most is None else min(_PAGE, most - len(items))
        given = {name: value for name, value in query.items() if value is not None}
        page = yield from server.call("GET", f"{route}?{urlencode(given)}")
        items += page[member]
        if page["next"] is None:
            break
        query["after"] = page["next"]
    return items


def message(
    server: Server, queue: str, id: str, wait: float, retry_for: float | None = None
) -> Steps[Message]:
    route = f"{path('queues', queue, 'messages', id)}?wait={wait:.3f}"
    raw = yield from server.call("GET", route, wait=wait, retry_for=retry_for)
    return read_message(queue, raw)


def bundle_counts(server: Server, bundle: str) -> Steps[BundleCounts]:
    reply = yield from server.call("GET", path("bundles", bundle))
    counts: BundleCounts = reply["counts"]
    return counts


def members(server: Server, bundle: str) -> Steps[list[Member]]:
    rows = yield from listing(server, path("bundles", bundle, "results"), "results")
    return [Member(row["queue"], row["id"], row["state"], row.get("result")) for row in rows]


def results(server: Server, bundles: Iterable[str], kind: Any) -> Steps[list[Any]]:
    """Returns the results of those members that are done, as values of the type `kind`."""
    load = codec_for(kind).load
    loaded: list[Any] = []
    for bundle in bundles:
        all_members = yield from members(server, bundle)
        for member in all_members:
            try:
                loaded += [load(member.result)] if member.state == "done" else []
            except TypeError as error:
                raise TypeError(f"the result of the member {member.id!r}: {error}") from None
    return loaded
