"""Which cells are said to endanger a file."""

import os
from types import ModuleType, SimpleNamespace

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from convmagic.notebook.cells import CellLog, CellRun
from convmagic.notebook.rerun.choosing import PlannedCell, Rerun
from convmagic.notebook.rerun.concerns import with_concerns

FILES = ("runs/a/model", "model.h5", "weights.npy", "data.csv", "log.txt")


@pytest.fixture(scope="module")
def log():
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}), user_module=ModuleType("notebook"))
    return CellLog(shell)


@pytest.fixture
def concern(log, tmp_path, monkeypatch):
    shell = log._shell
    monkeypatch.chdir(tmp_path)
    shell.starting_dir, shell.user_ns["computed"] = str(tmp_path), tmp_path / "runs"
    for folder in ("runs/a", "empty"):
        os.makedirs(folder)
    for name in FILES:
        (tmp_path / name).write_text("kept")
        os.utime(name, (0, 0))

    def concern(*sources, ran=None):
        log.begin(SimpleNamespace(raw_cell="", store_history=True))
        exec(ran or "", {"os": os})
        run = log.end(None)
        cells = tuple(PlannedCell(source, None, "", run) for source in sources)
        return with_concerns(Rerun(cells, "page", CellRun("")), shell, log.files).cells[-1].concern

    return concern


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("shutil.rmtree('runs/a')", "runs/a"),
        ("name = 'a'\nshutil.rmtree(f'runs/{name}')", "runs/a"),
        ("shutil.rmtree(f'runs/{choose()}')", "runs/a"),
        ("shutil.rmtree(computed / 'a')", "runs/a"),
        ("(Path('runs') / 'a' / 'model').unlink()", "runs/a/model"),
        ("os.chdir('runs'); os.remove(os.path.join('a', 'model'))", "runs/a/model"),
        ("%cd runs\nopen('a/model', mode='wb')", "runs/a/model"),
        ("h5py.File('model.h5', 'w')", "model.h5"),
        ("def keep(path): torch.save(net, path)\nkeep('model.h5')", "model.h5"),
        ("np.save('weights', w)", "weights.npy"),
        ("%%time\ntable.to_csv('data.csv')", "data.csv"),
        ("shutil.copy('data.csv', 'log.txt')", "overwrite log.txt."),
        ("Path('log.txt').write_text('')", "log.txt"),
        ("%%writefile log.txt\nnew", "log.txt"),
        ("keras.callbacks.ModelCheckpoint(filepath='model.h5')", "model.h5"),
        *((line, "another program") for line in ("!rm -rf runs", "!echo > log.txt", "!ls && python prepare.py")),
        *((line, "another program") for line in ("%%bash\nls\nmv a b", "%rm x", "subprocess.run(['make'])")),
        ("!wget -O data.csv https://example.org", "another program"),
    ],
)
def test_what_a_cell_would_do(concern, source, said):
    assert said in concern(source)


@pytest.mark.parametrize(
    "source",
    [
        "shutil.rmtree('empty'); np.save('new.npy', np.load('weights.npy'))",
        "open('log.txt', 'a').write('data.csv'); open('data.csv').read()",
        "table = pd.read_csv('data.csv'); net = load_checkpoint('model.h5'); name.replace('runs', 'x')",
        "def unused(): os.remove('log.txt')",
        "%%writefile -a log.txt\nmore",
        "!pip install -q 'jax[cuda12]' flax>=0.10 > /dev/null 2>&1\n!nvidia-smi | head\n%pip install optax",
        "os.makedirs('runs', exist_ok=True)",
        "not even ) python",
    ],
)
def test_a_harmless_cell_is_no_concern(concern, source):
    assert concern(source) is None


def test_a_function_counts_for_the_cell_that_calls_it(concern):
    assert "log.txt" in concern("def clean(): os.remove('log.txt')", "def start(): clean()", "start()")


@pytest.mark.each_python
@pytest.mark.parametrize(
    ("ran", "said"),
    [
        ("open('new', 'w').close()", "new"),
        ("open('draft', 'x').close(); os.replace('draft', 'log.txt')", "log.txt"),
        ("import shutil; shutil.rmtree('empty'); os.mkdir('empty'); open('empty/model', 'x').close()", "empty"),
        ("os.system('rm -f log.txt; touch log.txt')", "log.txt"),
        ("os.utime('model.h5')", "model.h5"),  # as native code would
        ("open('log.txt', 'a').close(); open('data.csv').close(); os.system('true')", None),
        ("open('gone', 'w').close(); os.remove('gone')", None),
    ],
)
def test_what_a_cell_did_last_time(concern, ran, said):
    found = concern("helper.prepare()", ran=ran)
    assert found == (said and f"Last time it wrote or removed {said}, which it may now overwrite or remove.")
