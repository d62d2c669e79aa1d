"""Kept settings: whose they are, what they yield to, and files that cannot be trusted."""

import json
import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convmagic.model.evidence import Gpu
from convmagic.notebook import kept_file, notebook_path
from convmagic.notebook.cells import CellLog
from convmagic.notebook.fixes import keeping
from convmagic.notebook.fixes.applying import set_env
from convmagic.notebook.fixes.history import Applied, FixHistory
from convmagic.notebook.fixes.keeping import Keeping
from convmagic.probes import install, nvml

FRACTION, TWIN = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class Kernel:
    def __init__(self, folder, cells):
        history = SimpleNamespace(input_hist_raw=["", *cells])
        self.shell = SimpleNamespace(user_ns={}, starting_dir=folder, ipython_dir=folder / "ipython")
        self.shell.history_manager = history
        self.history, self.cells = FixHistory(), CellLog(self.shell)
        self.keeping = Keeping(self.shell, self.history, self.cells)

    @property
    def file(self):
        return kept_file(self.shell, notebook_path(self.shell))

    def keep(self, **env):
        self.history.entries.append(Applied("a-fix", "", "", env, {name: os.environ.get(name) for name in env}))
        set_env(env)
        return self.keeping.keep()

    def load(self):
        return self.keeping.apply(self.file)


@pytest.fixture
def start(monkeypatch, tmp_path):
    def start(notebook="train.ipynb", gpu="T4", cells=(), read=(), **env):
        (tmp_path / notebook).parent.mkdir(exist_ok=True)
        (tmp_path / notebook).touch()
        monkeypatch.setattr(os, "environ", {"JPY_SESSION_NAME": str(tmp_path / notebook), **env})
        monkeypatch.setattr(nvml, "read_gpus", lambda: [Gpu(0, gpu, total=15 * 2**30)] if gpu else [])
        monkeypatch.setattr(install, "variables_already_read", lambda: read)
        return Kernel(tmp_path, cells)

    return start


def test_they_belong_to_one_notebook_on_one_kind_of_gpu(start):
    start().keep(**{FRACTION: "0.7"})
    start(gpu="A100").keep(**{PREALLOCATE: "false"})
    for place, expected in [
        ({}, {FRACTION: "0.7"}),
        ({"gpu": "A100"}, {PREALLOCATE: "false"}),
        ({"gpu": "H100"}, {}),
        ({"gpu": None}, {}),
        ({"notebook": "other.ipynb"}, {}),
        ({"notebook": "theirs/train.ipynb"}, {}),
    ]:
        start(**place).load()
        assert {name: value for name, value in os.environ.items() if name.startswith("XLA")} == expected
    assert start().keeping.forget().tone == "done"
    assert (start(gpu="A100").load(), start().keeping.forget().tone) == (None, "refused")


@pytest.mark.parametrize(
    ("now", "cells", "expected"),
    [
        ({FRACTION: "0.99"}, (), {FRACTION: "0.7"}),  # the kernel's own value, which the fix replaced
        ({FRACTION: "0.99"}, (f"%env {FRACTION}=0.99",), {FRACTION: "0.99"}),
        ({}, (f"%load_ext convmagic\nos.environ['{TWIN}'] = '0.5'",), {}),  # which is still to come
        ({FRACTION: "0.5"}, (), {FRACTION: "0.5"}),
        ({TWIN: "0.5"}, (), {TWIN: "0.5"}),
    ],
)
def test_they_yield_to_the_users_own_value(start, now, cells, expected):
    start(**{FRACTION: "0.99"}).keep(**{FRACTION: "0.7", PREALLOCATE: "false"})
    line = start(cells=cells, **now).load()
    assert {name: os.environ[name] for name in (FRACTION, TWIN) if name in os.environ} == expected
    assert (os.environ[PREALLOCATE], "Your own" in line) == ("false", expected == now)


@pytest.mark.parametrize("line", [f"os.environ['{TWIN}'] = '0.5'", f"os.environ.setdefault('{FRACTION}', '0.5')"])
def test_they_make_way_for_a_later_cell_that_would_not_overwrite_them(start, line):
    start().keep(**{FRACTION: "0.7"})
    (kernel := start()).load()
    kernel.keeping.yield_to(line)
    assert FRACTION not in os.environ


def test_once_jax_has_started_nothing_is_set(start):
    start().keep(**{FRACTION: "0.7"})
    assert "has started already" in start(read=(FRACTION,)).load()
    assert FRACTION not in os.environ


@pytest.mark.parametrize(
    "place", [{"notebook": "Untitled3.ipynb"}, {"notebook": "Console 1"}, {"COLAB_RELEASE_TAG": "1"}, {"gpu": None}]
)
def test_with_no_lasting_place_it_gives_the_lines(start, tmp_path, place):
    status = start(**place).keep(**{FRACTION: "0.7"})
    assert (status.tone, status.lines) == ("refused", f'import os\nos.environ["{FRACTION}"] = "0.7"')
    assert not (tmp_path / "ipython").exists()


def test_a_notebook_that_was_renamed_is_found_by_its_cells(start, tmp_path):
    kernel = start("Untitled.ipynb")
    kernel.cells.begin(SimpleNamespace(raw_cell="train()", store_history=True, cell_id="c1"))
    (tmp_path / "Untitled.ipynb").unlink()
    (tmp_path / "named.ipynb").write_text(json.dumps({"cells": [{"id": "c1"}]}, indent=1))
    assert kernel.keep(**{FRACTION: "0.7"}).headline.startswith("Kept for named.ipynb")
    assert "In force" in start("named.ipynb").load()


def version_1(**env):
    settings = {name: {"value": value, "replaces": None} for name, value in env.items()}
    return json.dumps({"version": 1, "notebook": "train.ipynb", "gpus": {"T4, 15 GiB": settings}})


def test_a_file_of_version_1_is_read(start):
    (kernel := start()).file.parent.mkdir(parents=True)
    kernel.file.write_text(version_1(**{FRACTION: "0.7"}))
    assert (kernel.load()[:8], os.environ[FRACTION]) == ("In force", "0.7")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        version_1(**{FRACTION: "0.7"})[:-9],
        version_1(**{FRACTION: "0.7", "LD_PRELOAD": "a.so"}),
        version_1(PATH=None),
        version_1(**{FRACTION: 0.7}),
        version_1(**{FRACTION: "0\0"}),
        '{"version": 2}',
    ],
)
def test_a_file_that_cannot_be_trusted_gets_one_line_and_sets_nothing(start, text):
    (kernel := start(PATH="bin")).file.parent.mkdir(parents=True)
    kernel.file.write_text(text)
    before, line = dict(os.environ), kernel.load()
    assert ("not applied" in line, "\n" in line, os.environ) == (True, False, before)
    is_newer = '"version": 2' in text
    assert kernel.keep(**{FRACTION: "0.7"}).tone == ("refused" if is_newer else "done")
    assert (kernel.file.read_text() == text) is is_newer


def test_a_write_that_fails_leaves_the_old_file(start, monkeypatch):
    (kernel := start()).keep(**{FRACTION: "0.7"})
    before = kernel.file.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left" in kernel.keep(**{FRACTION: "0.5"}).headline
    assert (kernel.file.read_bytes(), list(kernel.file.parent.iterdir())) == (before, [kernel.file])


KEYS = st.sampled_from(["version", "gpus", "value", "replaces", FRACTION, "PATH"])
DATA = st.recursive(st.none() | st.integers(0, 2) | st.text(max_size=3), lambda inner: st.dictionaries(KEYS, inner))


@given(DATA)
def test_any_json_is_refused_or_holds_only_settings(tmp_path_factory, gpus):
    (path := tmp_path_factory.getbasetemp() / "kept.json").write_text(json.dumps({"version": 1, "gpus": gpus}))
    try:
        kept = keeping._read_file(path)
    except ValueError:
        return
    assert {name for env in kept.values() for name in env} <= {FRACTION}
