import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import millpond
import psycopg
from fastapi import FastAPI, HTTPException
from fastapi.responses import FileResponse

from shop.database import TABLES, connect
from shop.tasks import Item, charge, pack


@contextlib.asynccontextmanager
async def create_tables(_: FastAPI) -> AsyncIterator[None]:
    with connect() as conn:
        conn.execute(TABLES)
    yield


api = FastAPI(lifespan=create_tables)


@api.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@api.post("/orders")
def place_order(items: list[Item]) -> dict[str, int]:
    try:
        with connect() as conn:
            cents = sum(item.cents for item in items)
            [(order,)] = conn.execute(
                "insert into orders (cents) values (%s) returning id", [cents]
            )
            charge.options(conn=conn, bundle=f"paid-{order}").send(order)
            pack.options(conn=conn, id=f"order-{order}", after=f"paid-{order}").send(order, items)
    except psycopg.errors.CheckViolation:
        raise HTTPException(422, "an order has to cost something") from None
    return {"order": order}


@api.get("/orders/{order}")
def show_order(order: int) -> dict[str, object]:
    try:
        job = pack.job(f"order-{order}").status()
    except millpond.NotFound:
        raise HTTPException(404, "there is no such order in the last day") from None
    return {"state": job.state, "progress": job.progress or 0, "parcel": job.result}
