import os

import psycopg

TABLES = """
create table if not exists orders (id serial primary key, cents integer not null check (cents > 0));
create table if not exists payments (order_id integer references orders, cents integer not null);
"""


def connect() -> psycopg.Connection:
    """Returns a connection, whose `with` block is one transaction."""
    return psycopg.connect(os.environ["DATABASE_URL"])
