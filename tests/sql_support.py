"""Run a query over a frame on SQLite, DuckDB or a PostgreSQL server that the tests start."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
from psycopg import sql

POSTGRES_TYPES = {
    "bool": "boolean",
    "int64": "bigint",
    "float": "real",
    "double": "double precision",
    "date32[day]": "date",
    "timestamp[us]": "timestamp",
    "timestamp[us, tz=UTC]": "timestamptz",
    "decimal128(6, 2)": "numeric(6, 2)",
}


@contextmanager
def start_postgres():
    """Yield a function that connects to a server, which listens only on a Unix socket."""
    debian_directories = map(str, Path("/usr/lib/postgresql").glob("*/bin"))
    if not (
        initdb := shutil.which(
            "initdb", path=os.pathsep.join([*debian_directories, *os.get_exec_path()])
        )
    ):
        pytest.skip("PostgreSQL is not installed: no initdb in /usr/lib/postgresql or on PATH")
    user = "nobody" if os.getuid() == 0 else None  # the server refuses to run as root
    # pytest's directories are private to their owner, and can be too long for a socket's path.
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [Path(initdb).resolve().with_name(name), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdin=subprocess.DEVNULL)

        def connect_to_database(name="postgres"):
            return psycopg.connect(
                host=directory, port=5432, user="tester", dbname=name, autocommit=True,
                client_encoding="UTF8", options="-c TimeZone=UTC -c jit=off",
            )  # fmt: skip

        run_program("initdb", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        options = f"-k {directory} -p 5432 -c listen_addresses= -F"
        try:
            run_program("pg_ctl", "start", "-l", "log", "-o", options)
            yield connect_to_database
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


def list_rows(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def fetch_frame(cursor):
    return pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description])


def run_on_sqlite(query, table, name):
    """Dates and decimals are stored as text, and booleans as integers."""
    rows = [
        [value if isinstance(value, int | float | None) else str(value) for value in row]
        for row in list_rows(table)
    ]
    with closing(sqlite3.connect(":memory:")) as connection:
        columns, marks = ",".join(map(quote_name, table.column_names)), "?," * table.num_columns
        connection.execute(f"CREATE TABLE {quote_name(name)} ({columns})")
        connection.executemany(f"INSERT INTO {quote_name(name)} VALUES ({marks[:-1]})", rows)
        return fetch_frame(connection.execute(query))


def run_on_duckdb(query, table, name):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        connection.register("arrow_rows", table)
        connection.execute(f"CREATE TABLE {quote_name(name)} AS SELECT * FROM arrow_rows")
        return fetch_frame(connection.execute(query))


def run_on_postgres(connection, query, table: pa.Table, name):
    columns = ",".join(
        f"{quote_name(field.name)} {POSTGRES_TYPES.get(str(field.type), 'text')}"
        for field in table.schema
    )
    with connection.transaction(force_rollback=True), connection.cursor() as cursor:
        cursor.execute(f"CREATE TABLE {quote_name(name)} ({columns})")
        with cursor.copy(sql.SQL("COPY {} FROM STDIN").format(sql.Identifier(name))) as copy:
            for row in list_rows(table):
                copy.write_row(row)
        return fetch_frame(cursor.execute(query))
