import pytest
from support.lab import running_chromium, running_lab


@pytest.fixture(scope="session")
def browser():
    """One for all tests of a process, where a second Playwright cannot start."""
    with running_chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def lab(tmp_path_factory, browser):
    with running_lab(tmp_path_factory.mktemp("lab"), browser) as lab:
        yield lab


@pytest.fixture
def open_notebook(lab, request):
    opened, failures, files = [], request.session.testsfailed, set(lab.folder.iterdir())

    def open_notebook(*sources, **options):
        opened.append(lab.open(*sources, **options))
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        notebook.close()
    for path in set(lab.folder.iterdir()) - files:  # cells wait for files, and the next test has the same folder
        if path.is_file() and path.suffix != ".ipynb":
            path.unlink()
    if request.session.testsfailed > failures:  # it may have left a dialog or a theme behind
        lab.drop_shared_page()
