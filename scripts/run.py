"""Run a command in the project's environment, which is set up on first use.

    python scripts/run.py dist-logreg demo

This is `uv run`. Where uv is missing, pip installs it into the checkout. The environment uses
the Python version in .python-version, which uv downloads if necessary. If uv cannot, it uses any
installed version that the package supports.
"""

# This script runs before the environment exists, so it must parse on an old system Python.
from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
LOCAL_UV_DIRECTORY = ROOT / ".uv"
MINIMUM_VERSION = (3, 14)


def find_uv() -> str | None:
    return shutil.which(
        "uv", path=os.pathsep.join([str(LOCAL_UV_DIRECTORY / "bin"), *os.get_exec_path()])
    )


def find_python(uv: str, request: str, *options: str, **run_options: Any) -> str | None:
    """Return the path of an interpreter that satisfies `request`, or None if uv can get none."""
    command = [uv, "run", "--no-project", "--python", request, *options]
    command += ["python", "-c", "import sys; print(sys.executable)"]
    result = subprocess.run(command, capture_output=True, text=True, **run_options)
    return None if result.returncode else result.stdout.strip()


def find_fallback_python(uv: str) -> str | None:
    """Return the interpreter to use instead of the pinned version, if that is unavailable."""
    pinned_version = (ROOT / ".python-version").read_text().strip()
    # Only the first run tries to download, since a failed attempt can take long.
    options = ["--no-python-downloads"] if (ROOT / ".venv").exists() else []
    if find_python(uv, pinned_version, *options, cwd=ROOT):
        return None
    if sys.version_info >= MINIMUM_VERSION:
        return sys.executable
    # pyenv starts the system's Python when it lacks the pinned version, and its shims find the
    # user's own version only outside the checkout and without the variables that it exported.
    environment = {k: v for k, v in os.environ.items() if k not in ("PYENV_VERSION", "PYENV_DIR")}
    request = ">={}.{}".format(*MINIMUM_VERSION)
    return find_python(uv, request, "--no-python-downloads", cwd=ROOT.anchor, env=environment)


def main() -> None:
    if not find_uv():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target"]
        subprocess.run([*install, str(LOCAL_UV_DIRECTORY), "uv"], check=True)
    uv = find_uv() or sys.exit(f"pip did not install uv into {LOCAL_UV_DIRECTORY}")
    fallback_python = None if "UV_PYTHON" in os.environ else find_fallback_python(uv)
    if fallback_python:
        os.environ["UV_PYTHON"] = fallback_python
    os.execv(uv, [uv, "run", "--project", str(ROOT), *sys.argv[1:]])


if __name__ == "__main__":
    main()
