"""Sets up a virtual environment beside this file, then opens the tour or runs the checks.

Needs only Python. Arguments after the task go to JupyterLab or pytest. `install` only sets up the checks.
"""

import argparse
import ast
import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent


class Stack(NamedTuple):
    python: str  # the version that it prefers
    extras: str
    tests: list[str]


def kernel_tests(*names: str) -> list[str]:
    return [f"tests/kernel/test_{name}.py" for name in names]


def marked(marks: str) -> list[str]:
    return ["--ignore=tests/gpu", "-m", marks]


# An older stack runs the tests that depend on a version which no stack above it has.
STACKS = {
    "newest": Stack("3.12", "test", []),
    "colab": Stack(
        "3.13",
        "test-batch,test-kernel,test-models",
        marked("each_jax or each_ipykernel or each_ipython or each_python"),
    ),
    "colab-cuda13": Stack(
        "3.13", "test-kernel,test-models", [*kernel_tests("deaths", "front_ends", "hook"), *marked("each_jax")]
    ),
    "oldest": Stack("3.10", "test-batch,test-kernel,test-models", marked("each_jax or each_ipykernel or each_python")),
    "frameworks": Stack(
        "3.11",
        "test-browser,test-kernel",
        [
            *kernel_tests("torch", "tensorflow"),
            "tests/unit/test_shapes_torch.py",
            "tests/browser",
            *marked("subshells or not browser"),
        ],
    ),
}
# pip's settings -> the variables that give them to uv, which reads none of pip's
UV_SETTINGS = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}


def run(*command: object, env: "dict[str, str] | None" = None) -> None:
    if status := subprocess.call([str(word) for word in command], cwd=ROOT, env=env):
        sys.exit(status)


def succeeds(*command: object) -> bool:
    return subprocess.call([str(word) for word in command], cwd=ROOT) == 0


def find_python(version: str) -> str:
    """conda-forge's comes first. It is built with optimisations that pyenv leaves out, and imports a quarter faster."""
    own, pyenv = ROOT / f".venv-python{version}", Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    if shutil.which("micromamba") and not own.exists():
        succeeds("micromamba", "create", "-qy", "-p", own, "--override-channels", "-cconda-forge", f"python={version}")
    built = (*glob.glob(f"{own}/bin/python"), *glob.glob(f"{pyenv}/versions/{version}.*/bin/python"))
    for python in (*built, shutil.which(f"python{version}")):
        if python and subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return python
    return sys.executable


def environment(stack: str) -> Path:
    """Returns its Python. Only the newest has pip, which takes seconds to set up."""
    folder = ROOT / (".venv" if stack == "newest" else f".venv-{stack}")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        use_own = stack == "newest" and sys.version_info >= (3, 12)
        without_pip = [] if stack == "newest" else ["--without-pip"]
        run(sys.executable if use_own else find_python(STACKS[stack].python), "-m", "venv", *without_pip, folder)
    return python


def uv_settings(python: Path) -> dict[str, str]:
    """Makes uv look for packages where that Python's pip does, and choose among them as it does."""
    listed = subprocess.check_output([python, "-m", "pip", "config", "list"], text=True)
    pip = dict(line.split("=", 1) for line in listed.splitlines())
    settings = {"UV_INDEX_STRATEGY": "unsafe-best-match"}
    for section in ("global", "install", ":env:"):  # the last wins
        for name, variable in UV_SETTINGS.items():
            if value := ast.literal_eval(pip.get(f"{section}.{name}", "''")):
                separator = "," if name == "find-links" else " "
                settings[variable] = value if name.endswith("cert") else separator.join(value.split())
    return settings


def install(stack: str, extras: "str | None", with_uv: bool) -> Path:
    """Returns its Python. Without `extras` it installs nothing, which would take files from under running tests."""
    python, newest = environment(stack), environment("newest")
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    if extras is None:
        return python
    wanted = [*([] if stack == "newest" else ["-r", f"tests/stacks/{stack}.txt"]), "--editable", f".[{extras}]"]
    print(f"Installing into {python.parents[1].name}…", flush=True)
    if with_uv or python != newest:
        if not shutil.which("uv", path=newest.parent):
            run(newest, "-m", "pip", "install", "--quiet", "uv")
        env = os.environ | uv_settings(newest)
        run(newest, "-m", "uv", "pip", "install", "--quiet", "--python", python, *wanted, env=env)
    else:
        run(python, "-m", "pip", "install", "--quiet", *wanted)
    return python


def install_for_tests(stack: str, extras: "str | None") -> Path:
    # uv compiles no bytecode, and without it each of hundreds of kernels would compile JAX anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    python = install(stack, extras, with_uv=True)
    if not any(python.parents[1].glob("**/site-packages/jax/__pycache__")):
        # Once here, or every worker would compile the same files at the same time.
        run(python, "-c", "import anywidget, hypothesis, ipykernel.connect, jax.numpy, pytest")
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
    parser.add_argument("task", choices=["tour", "test", "install", "lint", "benchmark"])
    parser.add_argument("--stack", choices=STACKS, default="newest", help="which versions to test against")
    parser.add_argument("--soak", action="store_true", help="also run the long and repetitive tests")
    parser.add_argument("--workers", type=int, help="how many tests run at a time")
    parser.add_argument("--installed", action="store_true", help="install nothing, as after `install`")
    options, rest = parser.parse_known_args()
    stack = STACKS[options.stack]
    if options.task == "tour":
        python = install(options.stack, "tour", with_uv=False)
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        run(python, "-m", "jupyterlab", "notebooks/tour.ipynb", *as_root, *rest)
    elif options.task == "install":
        install_for_tests(options.stack, stack.extras + ",lint" * (options.stack == "newest"))
    elif options.task == "test":
        python = install_for_tests(options.stack, None if options.installed else stack.extras)
        has_browser = stack.extras == "test" or "test-browser" in stack.extras
        if has_browser and "--ignore=tests/browser" not in rest:
            install_browser(python)
        # One more than the cores, since tests also wait. Tests that are named run in one process.
        usual = 0 if rest else min((os.cpu_count() or 1) + 1, 6)
        workers = usual if options.workers is None else options.workers
        chosen = [*["-m", "not gpu"] * options.soak, *(rest or stack.tests)]
        chosen += [] if has_browser else ["--ignore=tests/browser"]
        run(python, "-m", "pytest", "-n", workers, "--dist", "loadgroup", *chosen)
    elif options.task == "benchmark":
        run(install(options.stack, "benchmark", with_uv=False), "benchmarks/costs.py", *rest)
    else:
        python = install(options.stack, None if options.installed else "lint", with_uv=True)
        run(python, "-m", "ruff", "check")
        run(python, "-m", "ruff", "format", "--check")
        run(python, "-m", "mypy")
        run(python.with_name("lint-imports"))


if __name__ == "__main__":
    main()
