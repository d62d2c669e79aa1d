"""Sets up a virtual environment beside this file, then opens the tour or runs the checks.

Needs only Python. Arguments after the task go to JupyterLab or pytest.
"""

import argparse
import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# name -> (the Python it prefers, the tests that depend on it)
STACKS = {
    "newest": ("3.12", []),
    "colab": ("3.13", ["-m", "not gpu and not browser and not slow"]),
    "colab-cuda13": ("3.13", [f"tests/kernel/test_{name}.py" for name in ("deaths", "front_ends", "hook")]),
    "oldest": ("3.10", ["-m", "not gpu and not browser and not slow"]),
    "subshells": ("3.11", ["tests/browser", "-k", "cured or during_a_cell"]),
    "frameworks": ("3.11", ["tests/kernel/test_torch.py", "tests/kernel/test_tensorflow.py"]),
}


def run(*command: object) -> None:
    if status := subprocess.call([str(word) for word in command], cwd=ROOT):
        sys.exit(status)


def succeeds(*command: object) -> bool:
    return subprocess.call([str(word) for word in command], cwd=ROOT) == 0


def find_python(version: str) -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in (*glob.glob(f"{pyenv}/versions/{version}.*/bin/python"), shutil.which(f"python{version}")):
        if python and subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return python
    return sys.executable


def environment(stack: str, extra: str) -> Path:
    folder = ROOT / (".venv" if stack == "newest" else f".venv-{stack}")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        use_own = stack == "newest" and sys.version_info >= (3, 12)
        run(sys.executable if use_own else find_python(STACKS[stack][0]), "-m", "venv", folder)
    pins = [] if stack == "newest" else ["-r", f"tests/stacks/{stack}.txt"]
    print(f"Installing into {folder.name}…", flush=True)
    run(python, "-m", "pip", "install", "--quiet", *pins, "--editable", f".[{extra}]")
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    return python


def install_browser(python: Path) -> None:
    if os.environ.get("CONVMAGIC_CHROMIUM") or any(
        map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    ):
        return
    can_use_apt = shutil.which("apt-get") and os.geteuid() == 0
    if can_use_apt and Path("/etc/os-release").read_text().count("\nID=debian"):
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-y", "-qq", "--no-install-recommends", "chromium")
    elif not succeeds(python, "-m", "playwright", "install", *(["--with-deps"] if can_use_apt else []), "chromium"):
        sys.exit("No browser could be installed. Install Chromium, or set CONVMAGIC_CHROMIUM to its path.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["tour", "test", "lint", "benchmark"])
    parser.add_argument("--stack", choices=STACKS, default="newest", help="which versions to test against")
    options, rest = parser.parse_known_args()
    python = environment(options.stack, options.task)
    if options.task == "tour":
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        run(python, "-m", "jupyterlab", "notebooks/tour.ipynb", *as_root, *rest)
    elif options.task == "test":
        install_browser(python)
        run(python, "-m", "pytest", *(rest or ["-n", "2", "--dist", "loadfile", *STACKS[options.stack][1]]))
    elif options.task == "benchmark":
        run(python, "benchmarks/costs.py")
    else:
        run(python, "-m", "ruff", "check")
        run(python, "-m", "ruff", "format", "--check")
        run(python, "-m", "mypy")


if __name__ == "__main__":
    main()
