"""Reads a mount as Superset and notebooks do, and prints the report that `tests/e2e/clients.rs` describes."""

import json
import os
from datetime import datetime
from decimal import Decimal

import pandas as pd
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGInspector

FIRST_ROW = "SELECT * FROM n.c__all ORDER BY _seq LIMIT 1"


def main() -> None:
    threshold = None if os.environ["ROUTE"] == "pooled" else 5
    engine = sa.create_engine("postgresql+psycopg://", connect_args={"prepare_threshold": threshold})
    with engine.connect() as connection:
        connection.execute(sa.text("CALL nuthatch.wait(:alias, timeout => '60 s')"), {"alias": "n"})
        list_relations(connection)
        read(connection)
        bind(connection)


def list_relations(connection: sa.Connection) -> None:
    inspector = sa.inspect(connection)
    assert isinstance(inspector, PGInspector)
    names = inspector.get_table_names("n") + inspector.get_foreign_table_names("n") + inspector.get_view_names("n")
    print(*names, sep="\n")
    for column in inspector.get_columns("c__all", "n"):
        print(column["name"], column["type"].compile(connection.dialect), sep="|")


def read(connection: sa.Connection) -> None:
    exact = pd.read_sql_query(FIRST_ROW, connection, coerce_float=False)
    print(*map(show, next(exact.itertuples(index=False))), sep="|")
    # The manual warns that pandas rounds unless it is told not to.
    assert pd.read_sql_query(FIRST_ROW, connection)["high"].dtype == "float64"


def show(value: object) -> str:
    match value:
        case bool():
            return "t" if value else "f"
        case datetime():
            return value.isoformat(" ").removesuffix(":00")
        case list():
            return json.dumps(value)
        case _:
            return str(value)


def bind(connection: sa.Connection) -> None:
    table = sa.Table("c__all", sa.MetaData(), schema="n", autoload_with=connection)
    matches = sa.select(sa.func.count()).where(
        table.c.who == os.environ["ADDRESS"], table.c.high == Decimal(os.environ["AMOUNT"])
    )
    for block in range(1, 13):
        print(connection.scalar(matches.where(table.c.block_number <= block)))


if __name__ == "__main__":
    main()
