"""Counts a published table's rows and totals its column `value` exactly, with no Nuthatch code.

Usage: lake.py TABLE ENGINE...

Spark and DuckDB download their Delta readers on first use, so here they read the Parquet files that
the log lists, and delta-rs is the one to read the log.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import duckdb
from deltalake import DeltaTable, QueryBuilder
from pyspark.sql import SparkSession

SPLIT = 10**20

Groups = Iterable[Sequence[Any]]


def query(high: str, low: str) -> str:
    return f"SELECT value_wide, count(*) AS n, sum({high}) AS high, sum({low}) AS low FROM t GROUP BY 1"


def with_delta(table: DeltaTable) -> Groups:
    low = f"value_dec % CAST('{SPLIT}' AS DECIMAL(38,0))"
    high = f"CAST(CAST(value_dec - {low} AS DECIMAL(50,0)) / CAST('{SPLIT}' AS DECIMAL(50,0)) AS DECIMAL(38,0))"
    result = QueryBuilder().register("t", table).execute(query(high, low)).read_all()
    return zip(*(column.to_pylist() for column in result.columns))


def with_checkpoint(table: DeltaTable) -> Groups:
    table.create_checkpoint()
    return with_delta(table)


def with_duckdb(table: DeltaTable) -> Groups:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.read_parquet(table.file_uris()).create_view("t")
    return connection.sql(query(f"value_dec::HUGEINT // {SPLIT}", f"value_dec::HUGEINT % {SPLIT}")).fetchall()


def with_spark(table: DeltaTable) -> Groups:
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    spark = builder.config("spark.driver.host", "127.0.0.1").config("spark.sql.shuffle.partitions", "1").getOrCreate()
    spark.read.parquet(*table.file_uris()).createOrReplaceTempView("t")
    return spark.sql(query(f"CAST(value_dec div {SPLIT} AS DECIMAL(38,0))", f"value_dec % {SPLIT}")).collect()


def totals(groups: Groups) -> str:
    rows = total = 0
    for wide, count, high, low in groups:
        rows += count
        total += int(high or 0) * SPLIT + int(low or 0)
        if wide is not None:
            total += count * int.from_bytes(wide[-32:], "big") * (-1 if len(wide) == 33 else 1)
    return f"{rows}|{total}"


if __name__ == "__main__":
    for engine in sys.argv[2:]:
        read = {"delta": with_delta, "checkpoint": with_checkpoint, "duckdb": with_duckdb, "spark": with_spark}[engine]
        print(totals(read(DeltaTable(sys.argv[1]))))
