"""Arguments and results, by their annotations."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID, uuid4

import pydantic
import pytest

import millpond


class Color(enum.Enum):
    RED = "red"


@dataclass
class Line:
    sku: str
    price: Decimal
    parts: "list[Line]" = field(default_factory=list)


@dataclass
class GiftLine(Line):
    card: str = ""


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


class Point(NamedTuple):
    x: int
    y: float


class Address(TypedDict, total=False):
    since: date


class Order(pydantic.BaseModel, strict=True):
    id: UUID
    placed_at: datetime = pydantic.Field(alias="placedAt")
    note: str = ""


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Patch(pydantic.BaseModel):
    kind: Literal["patch"] = "patch"
    email: str | None = None
    name: str | None = None
    token: UUID = pydantic.Field(default_factory=uuid4)
    more: "dict[str, list[Patch]]" = pydantic.Field(default_factory=dict)


class Renamed(pydantic.BaseModel):
    user_id: int = pydantic.Field(serialization_alias="userId")


class Bird(pydantic.BaseModel):
    wings: int = 2


class Fish(pydantic.BaseModel):
    fins: int = 4


class Owner(pydantic.BaseModel):
    pet: Bird | Fish


class Hidden(pydantic.BaseModel):
    cost: int = pydantic.Field(0, exclude=True)


@dataclass
class Counted:
    count: int = field(default=0, init=False)


@dataclass
class Seeded:
    seed: InitVar[int]


T = TypeVar("T")


@dataclass
class Page(Generic[T]):
    items: list[T]


COUNTED = Counted()
COUNTED.count = 3
NOW = datetime(2030, 1, 2, 3, 4, 5, 120_000, timezone.utc)
UserId = NewType("UserId", int)


def identity(annotation):
    """Returns a task that takes and returns this type, and the values that it has been given."""
    seen = []

    def same(value):
        seen.append(value)
        return value

    same.__annotations__ = {"value": annotation, "return": annotation}
    app = millpond.App()
    task = app.task(same)
    task.app = app
    return task, seen


def test_a_value_reaches_the_task_and_comes_back_as_it_was(pond):
    for annotation, value in [
        (int, 2**70),
        (float, 0.1),
        (bool, False),
        (str, "nul \0 and 🦆"),
        (bytes, b"\xff\x00"),
        (Any, {"a": [1, None]}),
        (Color, Color.RED),
        (Literal["a", Color.RED], Color.RED),
        (datetime, NOW),
        (date, NOW.date()),
        (time, time(3, 4)),
        (timedelta, timedelta(days=1, microseconds=5)),
        (Decimal, Decimal("0.10")),
        (Counted, COUNTED),
        (Owner, Owner(pet=Fish())),
        (Renamed, Renamed(user_id=1)),
        (list[Cat] | list[Line], [Line("a", Decimal(1))]),
        (Path, Path("/a/b")),
        (UserId, 7),
        (Annotated[UUID, "id"], uuid4()),
        (int | None, None),
        (int | str, "1"),
        (Line | Order | None, Order(id=uuid4(), placedAt=NOW)),
        (list[Line], [Line("a", Decimal(1), [Line("b", Decimal(2))])]),
        (Sequence[date], [NOW.date()]),
        (set[int], {1, 2}),
        (tuple[int, str], (1, "a")),
        (tuple[Color, ...], (Color.RED,)),
        (dict[int, Point], {1: Point(1, 2.5)}),
        (Mapping[UUID, bool], {uuid4(): True}),
        (Address, {"since": NOW.date()}),
    ]:
        task, seen = identity(annotation)
        job = task.send(value)
        pond.run()
        for arrived in seen[0], job.result(0):
            assert (arrived, type(arrived)) == (value, type(value))


@pytest.mark.parametrize(
    "annotation, value, error",
    [
        (int, "42", "`value`: '42' is not int"),
        (int, True, "True is not int"),
        (float, float("inf"), "cannot be JSON"),
        (date, NOW, "does not fit"),
        (list[str], "abc", "is not a list"),
        (Literal["a"], "b", "is not one of"),
        (Line, Line("a", 1.5), "`value`: `price`: 1.5 is not Decimal"),
        (Line, GiftLine("a", Decimal(1)), "is GiftLine, not Line"),
        (Cat | Dog, Dog("rex"), "would be read back as Cat"),
        (list[Cat] | list[Dog], [Dog("rex")], "would be read back as .Cat"),
        (Cat | dict[str, str], {"name": "rex"}, "would be read back as Cat"),
        (str | UUID, uuid4(), "would be read back as '"),
        (Hidden, Hidden(cost=3), "cost.. would change"),
        (float | int, 2**60 + 1, "would be read back as 1.15"),
        (list[int] | set[int], {1}, "would be read back as .1."),
        (Seeded, Seeded(1), "has an InitVar"),
        (Page[Cat], Page([]), "is generic"),
        (Any, [{1: 2}], "the key 1 would arrive as text"),
        (Login, Login(password="secret"), "would not be read back"),
        (dict, {1: "a"}, "the key 1 would arrive as text"),
        (Any, NOW, "Annotate each parameter"),
        (dict[str, Any], {"at": NOW}, "Annotate each parameter"),
        (millpond.App, None, "App cannot be JSON; use its id"),
        ("Unknown", 1, "not known at run time"),
    ],
)
def test_a_value_that_would_not_arrive_as_it_is_is_refused_at_the_send(annotation, value, error):
    with pytest.raises(TypeError, match=error):
        identity(annotation)[0].send(value)


def test_a_models_unset_fields_are_unset_in_the_task(pond):
    task, seen = identity(Patch)
    patch = Patch(name=None, more={"a": [Patch(email="a@example.org")]})
    task.send(patch)
    pond.run()
    assert (seen[0].token, seen[0].more["a"][0].token) == (patch.token, patch.more["a"][0].token)
    assert seen[0].model_fields_set - {"kind", "token"} == {"name", "more"}
    assert seen[0].more["a"][0].model_fields_set - {"kind", "token"} == {"email"}


def test_the_body_names_each_argument(pond):
    app = millpond.App()

    @app.task
    def ship(order: int, express: bool = False, *, to: str = None, **extra: date):  # noqa: RUF013
        return order, express, to, extra

    job = ship.send(42, to=None, by=NOW.date())
    assert job.status().json() == {"order": 42, "to": None, "by": "2030-01-02"}
    pond.run()
    assert job.result(0) == [42, False, None, {"by": "2030-01-02"}]
    for args, kwargs, error in [
        ((), {}, "`order` is missing"),
        ((1, True, "x"), {}, "too many"),
        ((1,), {"order": 2}, "given twice"),
    ]:
        with pytest.raises(TypeError, match=error):
            ship.send(*args, **kwargs)


def test_a_time_is_read_as_javascript_writes_it(pond):
    task, seen = identity(datetime)
    pond.client.send("default", {"value": "2030-01-02T03:04:05.12Z"}, headers={"task": task.name})
    pond.run()
    assert seen == [NOW]
