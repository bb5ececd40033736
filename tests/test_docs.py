import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "cluster" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def get_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if get_code_blocks(page, "python")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_examples_run_without_warnings(page, working_directory, capfd, caplog):
    """A page's `python` blocks run in order, followed by its `bash` blocks. `sh` blocks do not."""
    Path("example.py").write_text("\n".join(get_code_blocks(page, "python")), "utf-8")
    with warnings.catch_warnings(action="error", category=UserWarning):
        # pytest records these warnings, which Python would print to standard error.
        warnings.simplefilter("error", FutureWarning)
        warnings.filterwarnings("error", category=DeprecationWarning, module="<run_path>")
        runpy.run_path("example.py")
    assert not capfd.readouterr().err
    assert not [record for record in caplog.records if record.name == "dist_logreg"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for commands in get_code_blocks(page, "bash"):
        result = subprocess.run(["sh", "-ec", commands], env=os.environ | {"PATH": path})
        assert not result.returncode


def test_link_targets_exist():
    links = [
        (page.parent / path if path else page, anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8"))
    ]
    assert links
    assert not [path for path, _ in links if not path.exists()]
    assert not [
        (path, anchor) for path, anchor in links if anchor and anchor not in get_anchors(path)
    ]


def test_index_lists_every_page():
    index = (ROOT / "docs" / "index.md").read_text("utf-8")
    assert [page.name for page in PAGES[2:] if f"({page.name})" not in index] == ["index.md"]


def test_api_reference_matches_the_docstrings():
    script = runpy.run_path(str(ROOT / "scripts" / "build_api_reference.py"))
    assert script["OUTPUT_PATH"].read_text("utf-8") == script["build_reference"]()


def test_architecture_names_existing_files_and_functions():
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    paths = re.findall(r"`([\w/]+/[\w.]*)`", text)
    existing_paths = [
        f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}"
        for directory in ("dist_logreg", "scripts", "tests")
        for path in (ROOT / directory).rglob("*")
    ]
    assert not [path for path in paths if not any(p.endswith(f"/{path}") for p in existing_paths)]
    steps = re.findall(r"\| `(\w+)` \| `([\w/.]+)` \|", text)
    assert len(steps) > 10
    for name, path in steps:
        source = (ROOT / "dist_logreg" / path).read_text("utf-8")
        assert re.search(rf"(def|class) {name}\b", source), name
