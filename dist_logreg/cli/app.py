"""The commands and their flags. Each imports its implementation late, so that --help is quick."""

from typing import Annotated, Any

import typer

from dist_logreg import __version__
from dist_logreg._utils.options import get_option_fields
from dist_logreg.cli.arguments import parse_names, parse_options, parse_partition
from dist_logreg.cli.cluster import start_cluster
from dist_logreg.cli.options import add_flags, make_option
from dist_logreg.io.options import ReadOptions
from dist_logreg.tabular.options import TRAIN_OPTIONS

Data = Annotated[
    list[str],
    typer.Argument(
        help="Files, globs, directories or URLs: CSV, Parquet, Arrow IPC, JSON Lines, workbooks, "
        "LIBSVM or Delta Lake.",
        metavar="DATA",
    ),
]
ModelPath = Annotated[str, typer.Argument(help="A file that train wrote.", metavar="MODEL")]
Workers = Annotated[
    int | None, make_option("Workers of a local cluster; 0 runs in this process.", "N", min=0)
]
Quiet = Annotated[bool, make_option("Show no progress.", None, "--quiet")]
Json = Annotated[bool, make_option("Print JSON.", None, "--json")]

_READ_OPTIONS = ["scheduler", *get_option_fields(ReadOptions)]
# `compare` times plain fits of all rows, and chooses the layouts and solvers itself.
_NOT_COMPARED = {
    "group", "test_size", "cv", "scoring", "threshold", "init", "report", "standard_errors",
    "solver", "partition", "checkpoint", "time", "test", "cluster_by", "weight_type", "prior",
    "prior_weight",
}  # fmt: skip

app = typer.Typer(
    help="Row- and column-parallel logistic regression on Dask.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def print_version(
    version: Annotated[bool, make_option("Print the version.", None, "--version")] = False,
) -> None:
    if version:
        print(f"dist-logreg {__version__}")


@app.command()
def demo(workers: Annotated[int, make_option("Worker processes.", "N", min=1)] = 2) -> None:
    """Train on bundled data on a local cluster, by row and by column, side by side."""
    from dist_logreg.cli.demo import run_demo

    run_demo(workers)


@app.command(
    epilog="Example: dist-logreg train churn.csv --label left --test-size 0.3 --model churn.model"
)
@add_flags(TRAIN_OPTIONS)
def train(
    data: Data,
    model: Annotated[str | None, make_option("Write the model to this file.", "FILE")] = None,
    workers: Workers = None,
    quiet: Quiet = False,
    robust: Annotated[
        bool, make_option("Compute robust standard errors.", None, "--robust")
    ] = False,
    **flags: Any,
) -> None:
    """Train on tables or LIBSVM files, on threads or on a cluster.

    With neither --workers nor --scheduler, it uses threads if the data fits in memory, and
    otherwise a local cluster that spills to disk. A layout in --partition also starts a cluster.
    """
    options = parse_options(flags) | ({"standard_errors": "robust"} if robust else {})
    needs_workers = options.get("partition", "auto") not in ("auto", (1, 1))
    with start_cluster(workers, flags["scheduler"], is_default=needs_workers) as cluster:
        from dist_logreg.cli.train import run_train

        run_train(cluster, model, data=data, verbose=int(not quiet), **options)


@app.command(
    epilog="Example: dist-logreg predict churn.model new.csv --id customer --out scores.csv"
)
@add_flags(_READ_OPTIONS)
def predict(
    model: ModelPath,
    data: Data,
    out: Annotated[
        str,
        make_option(
            "A .csv, .csv.gz, .tsv or .parquet file, or DIR/ for one file per batch.", "FILE"
        ),
    ],
    id: Annotated[list[str] | None, make_option("Columns to copy to the output.", "A,B")] = None,
    out_format: Annotated[
        str | None,
        make_option(
            "Format of the files in DIR/: csv (the default), csv.gz, tsv, tsv.gz or parquet.",
            "NAME",
        ),
    ] = None,
    reasons: Annotated[
        int | None, make_option("Add the N columns that moved each row's score most.", "N", min=0)
    ] = None,
    workers: Workers = None,
    quiet: Quiet = False,
    **flags: Any,
) -> None:
    """Write each row's class and probabilities, in the order of the input."""
    id_columns, options = id and parse_names(id), parse_options(flags)
    with start_cluster(workers, flags["scheduler"], is_default=False) as cluster:
        from dist_logreg.cli.predict import run_predict

        run_predict(
            cluster, model, data, out, int(not quiet), id_columns, out_format, reasons, **options
        )


@app.command(epilog="Example: dist-logreg evaluate churn.model holdout.csv --report churn.html")
@add_flags(_READ_OPTIONS)
def evaluate(
    model: ModelPath,
    data: Data,
    json: Json = False,
    report: Annotated[str | None, make_option("Write an HTML report.", "FILE.html")] = None,
    label: Annotated[str | None, make_option("The label column, if it was renamed.", "COL")] = None,
    weight: Annotated[
        str | None, make_option("The column of row weights. Default: that of training.", "COL")
    ] = None,
    workers: Workers = None,
    quiet: Quiet = False,
    **flags: Any,
) -> None:
    """Score a model on labelled rows."""
    options = parse_options(flags)
    with start_cluster(workers, flags["scheduler"], is_default=False) as cluster:
        from dist_logreg.cli.evaluate import run_evaluate

        run_evaluate(cluster, model, data, json, int(not quiet), label, weight, report, **options)


@app.command(epilog="Example: dist-logreg compare churn.csv --label left --out comparison")
@add_flags([name for name in TRAIN_OPTIONS if name not in _NOT_COMPARED])
def compare(
    data: Data,
    out: Annotated[
        str | None, make_option("Directory for a CSV file, the table and a chart.", "DIR")
    ] = None,
    methods: Annotated[
        list[str] | None, make_option("Solvers to run in every layout. Default: lbfgs.", "A,B")
    ] = None,
    max_iter: Annotated[
        int | None, make_option("Maximum iterations of those solvers. Default: 100.", "N")
    ] = None,
    grid: Annotated[
        str | None, make_option("Shape of the grid. Default: the most nearly square.", "RxC")
    ] = None,
    workers: Workers = None,
    quiet: Quiet = False,
    **flags: Any,
) -> None:
    """Time the row, column and grid layouts on your data, and recommend one."""
    options = parse_options(flags | {"max_iter": max_iter})
    options |= {} if methods is None else {"methods": parse_names(methods)}
    options |= {} if grid is None else {"grid": parse_partition(grid)}
    with start_cluster(workers, flags["scheduler"], is_default=True) as cluster:
        from dist_logreg.cli.compare import run_compare

        run_compare(cluster, out, data=data, verbose=int(not quiet), **options)


@app.command()
@add_flags(["storage_options"])
def summary(
    model: ModelPath,
    json: Json = False,
    confidence: Annotated[
        float | None, make_option("Confidence level of the intervals. Default: 0.95.", "P")
    ] = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="Print every column and term of a large model.")
    ] = False,
    **flags: Any,
) -> None:
    """Print the importance of each column, then the coefficients and odds ratios."""
    from dist_logreg.cli.summary import run_summary

    run_summary(model, json, show_all, confidence, parse_options(flags).get("storage_options"))


@app.command(epilog="Example: dist-logreg export churn.model --out churn.sql --table customers")
@add_flags(["storage_options"])
def export(
    model: ModelPath,
    out: Annotated[str, make_option("The file to write: FILE.onnx or FILE.sql.", "FILE")],
    table: Annotated[str | None, make_option("The table that the SQL reads.", "NAME")] = None,
    dialect: Annotated[
        str | None,
        make_option(
            "A SQL dialect, such as snowflake. The default runs on SQLite, DuckDB and PostgreSQL.",
            "NAME",
        ),
    ] = None,
    id: Annotated[list[str] | None, make_option("Columns that the SQL copies.", "A,B")] = None,
    **flags: Any,
) -> None:
    """Write a model, with its encoding, as ONNX or as a SQL query."""
    from dist_logreg.cli.export import run_export

    storage_options = parse_options(flags).get("storage_options")
    run_export(model, out, storage_options, table=table, dialect=dialect, id=id and parse_names(id))
