import os
import uuid

import psycopg
import pytest
from fastapi.testclient import TestClient
from psycopg.conninfo import make_conninfo
from shop.web import api


@pytest.fixture
def millpond_postgres(monkeypatch):
    """Gives the test an empty database, for both the shop and the fixture `pond`."""
    name = f"shop_test_{uuid.uuid4().hex}"
    url = make_conninfo(os.environ["DATABASE_URL"], dbname=name)
    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as conn:
        conn.execute(f"create database {name}")
        monkeypatch.setenv("DATABASE_URL", url)
        yield url
        conn.execute(f"drop database {name} with (force)")


@pytest.fixture
def web(pond, monkeypatch):
    monkeypatch.setattr("shop.tasks.fetch_from_shelf", lambda item: None)
    with TestClient(api) as client:
        yield client
