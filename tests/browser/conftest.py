import pytest
from support.lab import running_lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def open_notebook(lab, request):
    opened, failures = [], request.session.testsfailed

    def open_notebook(*sources, **options):
        opened.append(lab.open(*sources, **options))
        return opened[-1]

    yield open_notebook
    (lab.folder / "neighbour.txt").unlink(missing_ok=True)
    for notebook in opened:
        notebook.close()
    if request.session.testsfailed > failures:  # it may have left a dialog or a theme behind
        lab.drop_shared_page()
