"""Commits an order together with its job, and then the job's result together with its ack.

pip install 'psycopg[binary]'
millpond migrate --postgres URL
python orders.py URL
"""

import json
import sys

import psycopg
from psycopg.types.json import Jsonb

QUEUE = "python-receipts"
LEASE_LOST = "MP409"


def place_order(db: psycopg.Connection) -> None:
    with db.transaction():
        [(order,)] = db.execute("insert into orders default values returning id")
        db.execute("select millpond.send(%s, %s)", [QUEUE, Jsonb({"order": order})])


def work(db: psycopg.Connection) -> None:
    """Runs up to ten jobs. A worker calls this in a loop, with a short sleep between calls."""
    # The receive commits by itself, so an attempt that crashes its worker still counts.
    jobs = db.execute("select receipt, body from millpond.receive(%s, 10)", [QUEUE])
    for receipt, body in jobs.fetchall():
        try:
            with db.transaction():
                order = json.loads(body)["order"]
                db.execute("update orders set is_receipt_sent = true where id = %s", [order])
                db.execute("select millpond.ack(%s, %s)", [QUEUE, receipt])
        except Exception as error:  # noqa: BLE001 - any failure fails only this job
            # The update was rolled back. If the lease is lost, the job is another worker's.
            if getattr(error, "sqlstate", None) != LEASE_LOST:
                nack(db, receipt, repr(error))


def nack(db: psycopg.Connection, receipt: str, reason: str) -> None:
    try:
        db.execute("select millpond.nack(%s, %s, error => %s)", [QUEUE, receipt, reason])
    except psycopg.Error as error:
        if error.sqlstate != LEASE_LOST:
            raise


def main(url: str) -> None:
    with psycopg.connect(url, autocommit=True) as db:
        db.execute("create temporary table orders (id serial primary key, is_receipt_sent boolean)")
        db.execute("select millpond.send(%s, 'not JSON', max_attempts => 1)", [QUEUE])
        place_order(db)
        work(db)
        [(order,)] = db.execute("select id from orders where is_receipt_sent")
        print(f"sent the receipt for order {order}")


if __name__ == "__main__":
    main(sys.argv[1])
