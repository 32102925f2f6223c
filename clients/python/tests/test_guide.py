"""Runs the code of docs/python.md."""

import ast
import re

import psycopg
from tests.servers import ROOT, Server


def is_declaration(statement):
    is_a_call_that_declares = re.match(r"app = |\w+\.schedule\(", ast.unparse(statement))
    kinds = ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    return is_a_call_that_declares or isinstance(statement, kinds)


def test_the_guides_code_runs(new_database, start, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    statements = ast.parse("".join(blocks)).body
    declarations = [ast.unparse(it) for it in statements if is_declaration(it)]
    others = [ast.unparse(it) for it in statements if not is_declaration(it)]
    (tmp_path / "tasks.py").write_text("\n".join(declarations))
    (tmp_path / "program.py").write_text("\n".join(["from tasks import *", *others]))

    database = new_database()
    with Server("--postgres", database) as server, psycopg.connect(database) as conn:
        conn.execute("create table orders (id integer); create table payments (id integer)")
        conn.commit()
        place = {"cwd": tmp_path, "MILLPOND_URL": server.url, "DATABASE_URL": database}
        worker = start("-m", "millpond", "work", "tasks:app", **place)
        program = start("program.py", **place)
        assert (program.wait(), program.output) == (0, "0 {'id': 42}\n")
        assert start("-m", "pytest", "tasks.py", **place).wait() == 0
        assert worker.stop() == 0
        assert conn.execute("select id from payments").fetchall() == [(42,)]
