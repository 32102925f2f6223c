from unittest import mock

import pytest
from shop.database import connect
from shop.tasks import Item, pack

TEA = [{"name": "pot", "cents": 1200}, {"name": "cup", "cents": 300}]


def rows(table):
    with connect() as conn:
        return conn.execute(f"select * from {table}").fetchall()


def test_an_order_is_charged_and_then_packed(web, pond):
    assert web.post("/orders", json=TEA).json() == {"order": 1}
    assert [job.task for job in pond.sent()] == ["charge", "pack"]
    assert pond.sent(pack)[0].arguments == {"order": 1, "items": [Item(**item) for item in TEA]}
    assert web.get("/orders/1").json() == {"state": "scheduled", "progress": 0, "parcel": None}

    pond.run()
    assert rows("payments") == [(1, 1500)]
    assert web.get("/orders/1").json() == {"state": "done", "progress": 1, "parcel": "parcel-1"}


def test_an_order_that_fails_half_way_leaves_no_job(web, pond):
    with mock.patch.object(pack, "options", side_effect=MemoryError), pytest.raises(MemoryError):
        web.post("/orders", json=TEA)
    assert (rows("orders"), pond.sent(), pond.run()) == ([], [], 0)


def test_packing_is_retried_without_a_second_charge(web, pond):
    web.post("/orders", json=TEA)
    with mock.patch("shop.tasks.fetch_from_shelf", side_effect=[None, OSError("jam"), None, None]):
        assert pond.run() == 3
    assert rows("payments") == [(1, 1500)]
    assert web.get("/orders/1").json()["parcel"] == "parcel-1"
