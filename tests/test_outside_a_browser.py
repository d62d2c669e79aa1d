"""The command line, terminal IPython, batch runners and the wheel."""

import json
import re
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import nbformat
import papermill
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter
from support import fake_gpu
from support.kernel import TESTS, kernel_env

ROOT = TESTS.parent
HOST_FULL = "import jax.numpy as jnp; jnp.ones(2**42).block_until_ready()"


def convmagic(*arguments, **options):
    command = [Path(sys.executable).with_name("convmagic"), *arguments]
    return subprocess.run(command, capture_output=True, **options)


def notebook(*sources):
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources], metadata=metadata)


@pytest.fixture
def clean_env(tmp_path, monkeypatch):
    for name, value in kernel_env(tmp_path, JAX_PLATFORMS="cpu").items():
        monkeypatch.setenv(name, value)


@pytest.mark.each_python
def test_explain_reads_a_file_or_standard_input():
    path = fake_gpu.RECORDED / "int32/output.log"
    assert json.loads(convmagic("explain", path, "--json").stdout)["cause"] == "unsupported-conv"
    assert b"input: s32[2,4,16,16]" in convmagic("explain", "-", input=path.read_bytes()).stdout


@pytest.mark.each_python
@pytest.mark.parametrize("content", [None, b"", bytes(range(256))], ids=["missing", "empty", "binary"])
def test_explain_refuses_what_is_no_log_in_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "x.log").write_bytes(content)
    result = convmagic("explain", tmp_path / "x.log")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, b"", 1)


@pytest.mark.each_ipython
def test_terminal_ipython_gets_text(clean_env):
    command = [sys.executable, "-m", "IPython", "--ext=convmagic", "-c", HOST_FULL]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "convmagic: host-memory\nJAX asked for 16 TiB of RAM" in result.stdout
    assert "Traceback" not in result.stdout


@pytest.mark.soak
@pytest.mark.each_ipython
def test_nbclient_and_papermill_fail(clean_env, tmp_path):
    failing = notebook("%load_ext convmagic", HOST_FULL, "open('reached', 'w')")
    nbformat.write(failing, tmp_path / "in.ipynb")
    with pytest.raises(CellExecutionError, match="JAX asked for 16 TiB"):
        NotebookClient(failing, resources={"metadata": {"path": tmp_path}}).execute()
    with pytest.raises(papermill.PapermillExecutionError, match="Out of memory allocating"):
        papermill.execute_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", cwd=tmp_path, progress_bar=False)
    assert not (tmp_path / "reached").exists()


@pytest.mark.each_ipython
@pytest.mark.soak
def test_the_documented_cure_drops_colabs_widget_state_and_keeps_the_card(clean_env, tmp_path):
    saved = notebook("%load_ext convmagic", "raise ValueError('RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.')")
    NotebookClient(saved, allow_errors=True).execute()
    # Colab lists the widgets without the "state" level. GitHub draws notebooks with nbconvert.
    saved.metadata.widgets = {kind: value["state"] for kind, value in saved.metadata.widgets.items()}
    nbformat.write(saved, tmp_path / "train.ipynb")

    (cure,) = re.findall(r"```python\n(import nbformat.*?)```", (ROOT / "docs/front-ends.md").read_text(), re.S)
    subprocess.run([sys.executable, "-c", cure], cwd=tmp_path, check=True)
    assert "widgets" not in nbformat.read(tmp_path / "train.ipynb", as_version=4).metadata
    assert 'class="cm-card' in HTMLExporter().from_filename(tmp_path / "train.ipynb")[0]


@pytest.mark.each_jax
@pytest.mark.soak
def test_the_tour_runs_to_its_end(clean_env):
    tour = nbformat.read(ROOT / "notebooks/tour.ipynb", as_version=4)
    (fitting,) = (cell for cell in tour.cells if cell.cell_type == "code" and "convmagic.fit" in cell.source)
    fitting.metadata.tags = ["raises-exception"]
    NotebookClient(tour).execute()
    if version("jax").startswith("0.4."):
        assert fitting.outputs[0].evalue.startswith(f"convmagic.fit cannot work with JAX {version('jax')}.")
    else:
        said = "".join(output.text for output in fitting.outputs)
        before, after, difference = map(float, re.findall(r"\d+(?:e-\d+)?", said))
        assert (after <= before / 2 + 1, difference < 1e-6) == (True, True)
    texts = [output.get("data", {}).get("text/plain", "") for cell in tour.cells for output in cell.get("outputs", [])]
    cards = [text for text in texts if text.startswith("convmagic: ")]
    assert [card.split()[1] for card in cards if "A recording" in card] == [
        "headroom",
        "gpu-contention",
        "out-of-memory",
    ]
    assert [card.split()[1] for card in cards[3:]] == ["out-of-memory", "host-memory"]


@pytest.mark.soak
@pytest.mark.each_jax
def test_the_training_notebook_checks_and_learns(clean_env):
    training = nbformat.read(ROOT / "notebooks/training.ipynb", as_version=4)
    NotebookClient(training).execute()
    setup, _, call, train = (cell.outputs for cell in training.cells if cell.cell_type == "code")
    assert "Test conv: Forward and backward are right on the CPU." in setup[0].data["text/plain"]
    assert "The largest batch that fits" in call[0].data["text/plain"]
    assert float(train[0].text.split()[1]) > 0.9


def test_check_exits_1_on_a_problem_and_gives_shell_lines(clean_env, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "80%")
    result = convmagic("check")
    assert (result.returncode, b"export XLA_PYTHON_CLIENT_MEM_FRACTION=0.8" in result.stdout) == (1, True)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION")
    result = convmagic("check", "--json")
    assert result.returncode == (json.loads(result.stdout)["status"] != "ok")
    assert convmagic("check", "--nope").returncode == 2


@pytest.mark.soak
def test_the_wheel_holds_the_widget_and_the_recordings(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {"convmagic/js/card.js", "convmagic/js/card.css", "convmagic/recordings/headroom.json"} <= set(names)
    # Also the programs that no module imports, such as a restart's entry.
    assert {path.relative_to(ROOT / "src").as_posix() for path in ROOT.glob("src/**/*.py")} <= set(names)
