import time

import millpond
from pydantic import BaseModel

from shop.database import connect

app = millpond.App()


class Item(BaseModel):
    name: str
    cents: int


@app.task(queue="payments", max_attempts=5, timeout="1m")
def charge(order: int) -> None:
    with connect() as conn:
        conn.execute("insert into payments select id, cents from orders where id = %s", [order])
        millpond.current_job().finish(conn)


@app.task(queue="warehouse", timeout="10m")
def pack(order: int, items: list[Item]) -> str:
    for packed, item in enumerate(items, 1):
        fetch_from_shelf(item)
        millpond.current_job().progress(packed / len(items))
    return f"parcel-{order}"


def fetch_from_shelf(item: Item) -> None:
    print("fetching", item.name)
    time.sleep(0.5)
