import ast
import subprocess
import sys
from importlib.util import find_spec

from dist_logreg.distributed.local_cluster.process import _TASK_MODULES
from tests.support import ROOT

PACKAGE_DIRECTORY = ROOT / "dist_logreg"
# A module imports only from its own layer or from those below it.
LAYERS = [
    {"__init__", "__main__", "cli"},
    {"comparison"},
    {"tabular"},
    {"estimator"},
    {"report", "plots", "metrics"},
    {"fitting"},
    {"model_selection"},
    {"evaluation"},
    {"optimize"},
    {"distributed"},
    {"io"},
    {"linalg"},
    {"_utils"},
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer}


def iterate_imports():
    """Yield the importing module's path in the package, and the imported name, as tuples."""
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        importer = path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((importer, (prefix + alias.name).split(".")) for alias in node.names)


def test_imports_point_down():
    edges = {
        (importer[0], name[1])
        for importer, name in iterate_imports()
        if name[0] == "dist_logreg" and name[1:] not in ([], ["__version__"])
    }
    assert ("fitting", "optimize") in edges
    assert not [edge for edge in edges if LAYER_INDICES[edge[1]] < LAYER_INDICES[edge[0]]]


def test_metrics_and_plots_are_the_only_top_level_modules():
    assert {path.stem for path in PACKAGE_DIRECTORY.glob("[!_]*.py")} == {"metrics", "plots"}


def test_only_the_dask_backend_and_the_local_cluster_import_distributed():
    importers = {importer[:2] for importer, name in iterate_imports() if name[0] == "distributed"}
    assert importers == {("distributed", "dask"), ("distributed", "local_cluster")}


def test_workers_need_neither_pandas_nor_scikit_learn():
    program = (
        "import sys, dist_logreg.optimize.solvers.registry, dist_logreg.distributed.scatter,"
        "dist_logreg.distributed.dask.backend, dist_logreg.fitting.prediction,"
        "dist_logreg.tabular.splitting, dist_logreg.tabular.design, dist_logreg.tabular.output,"
        "dist_logreg.tabular.loading, dist_logreg.tabular.scoring,"
        "dist_logreg.model_selection.path, dist_logreg.model_selection.penalty_grid,"
        "dist_logreg.model_selection.resampling, dist_logreg.model_selection.held_out,"
        "dist_logreg.evaluation.sums, dist_logreg.evaluation.arrays,"
        "dist_logreg.evaluation.standard_errors;"
        "print({'pandas', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_commands_on_files_need_no_scikit_learn(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,0\n2,1\n3,0\n4,1\n")
    program = (
        "import sys; from dist_logreg.cli.app import app\n"
        "for command in sys.argv[1:]: app(command.split(), standalone_mode=False)\n"
        "print('sklearn' in sys.modules)"
    )
    commands = [
        "train a.csv --label y --model m --workers 0 --seed 1 --class-weight balanced",
        "predict m a.csv --out p.csv",
        "summary m",
    ]
    output = subprocess.check_output([sys.executable, "-c", program, *commands], cwd=tmp_path)
    assert output.split()[-1] == b"False"


def test_train_and_predict_on_threads_need_neither_pandas_nor_dask(tmp_path):
    (tmp_path / "a.csv").write_text("x,g,y\n1,a,0\n2,b,1\n3,b,0\n4,a,1\n")
    program = (
        "import sys; from dist_logreg.cli.app import app\n"
        "for command in sys.argv[1:]: app(command.split(), standalone_mode=False)\n"
        "print({'pandas', 'dask'} & set(sys.modules))\n"
        "import dist_logreg; print(len(dist_logreg.load('m').summary()))"
    )
    commands = ["train a.csv --label y --model m", "predict m a.csv --out p.csv"]
    output = subprocess.check_output([sys.executable, "-c", program, *commands], cwd=tmp_path)
    assert output.split()[-2:] == [b"set()", b"4"]


def test_preloaded_modules_exist():
    """The local cluster names them as strings, which mypy cannot check."""
    assert not [name for name in _TASK_MODULES if not find_spec(f"dist_logreg.{name}")]
