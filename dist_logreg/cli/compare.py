"""`dist-logreg compare`"""

from typing import Any

from dist_logreg.cli.cluster import CommandCluster
from dist_logreg.cli.options import replace_options_with_flags
from dist_logreg.comparison.results import prepare_output_paths
from dist_logreg.comparison.runner import ComparisonJob
from dist_logreg.tabular.destinations import validate_output_path


def run_compare(cluster: CommandCluster, out: str | None = None, **options: Any) -> None:
    job = ComparisonJob(**options)
    storage_options = job.table.storage_options
    for path in [] if out is None else prepare_output_paths(out, storage_options):
        validate_output_path(path, job.table.data.source, storage_options)
    cluster.connect_client()
    comparison = job.run_benchmarks()
    comparison.recommendation = replace_options_with_flags(comparison.recommendation)
    print(comparison)
    if out is not None:
        comparison.write(out, storage_options=storage_options)
