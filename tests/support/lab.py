"""A real JupyterLab on the loopback address, driven in Chromium."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import uuid

import nbformat
from playwright.sync_api import expect, sync_playwright

from support import fake_gpu
from support.kernel import PORTS, kernel_env, wait_for

expect.set_options(timeout=60_000)

OWN_PORTS = """\
from jupyter_client.connect import LocalPortCache
from support.kernel import PORTS
LocalPortCache.find_available_port = lambda self, ip: next(PORTS)
"""
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"


@contextlib.contextmanager
def running_chromium():
    """With no path, Playwright uses its own download. Emulating a GPU would slow every page."""
    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CONVMAGIC_CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-software-rasterizer"])


@contextlib.contextmanager
def running_lab(folder, browser):
    fake_gpu.add_to_startup(folder)
    # A kernel's shutdown then does not search all of JAX for garbage, which takes seconds.
    freezing = "get_ipython().events.register('post_run_cell', lambda _: __import__('gc').freeze())"
    (folder / "ipython/profile_default/startup/freezing.py").write_text(freezing)
    settings = folder / "settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false", "checkForUpdates": false}')
    (folder / "config/labconfig").mkdir(parents=True)
    (folder / "config/labconfig/page_config.json").write_text('{"buildCheck": false}')  # which starts Node.js
    (folder / "config/jupyter_server_config.py").write_text(OWN_PORTS)
    env = kernel_env(
        folder,
        JAX_PLATFORMS="cpu",
        JUPYTER_CONFIG_DIR=str(folder / "config"),
        JUPYTER_DATA_DIR=str(folder / "data"),
        JUPYTER_RUNTIME_DIR=str(folder / "runtime"),
        JUPYTERLAB_SETTINGS_DIR=str(folder / "settings"),
        JUPYTERLAB_WORKSPACES_DIR=str(folder / "workspaces"),
        PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    )
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"]
    options += [f"--port={next(PORTS)}"]  # two servers that start together would both choose 8888
    options += ["--JupyterNotebookApp.expose_app_in_browser=True"]
    options += ["--LanguageServerManager.autodetect=False"]  # the search starts Node.js for each server
    with (folder / "lab.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options, "--LabApp.extension_manager=readonly"],
            cwd=folder,
            env=env,
            stdout=log,
            stderr=log,
        )
    try:

        def described():  # the file is there before its text is
            texts = (path.read_text() for path in folder.glob("runtime/jpserver-*.json"))
            return next((text for text in texts if text.rstrip().endswith("}")), None)

        info = json.loads(wait_for(described, 90))
        yield Lab(folder, info, browser)
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):  # Jupyter's own shutdown can hang
            server.wait(10)
        server.kill()
        server.wait()


class Lab:
    def __init__(self, folder, info, browser):
        self.folder, self._info = folder, info
        self._context = browser.new_context()  # one for all pages, so that they share its cache
        self._shared_page = None

    def open(self, *sources, name=None, app="lab", viewport=None):
        """Opens a new notebook with these cells, or the named one.

        Loading JupyterLab costs more than most tests, so new notebooks take turns in one page.
        A named one gets a page that has never shown a card.
        """
        shares = name is None and app == "lab"
        if name is None:
            name = f"train-{uuid.uuid4().hex[:4]}.ipynb"
            kernelspec = {"name": "python3", "display_name": "Python 3"}
            cells = [nbformat.v4.new_code_cell(source) for source in sources]
            nbformat.write(
                nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), self.folder / name
            )
        page = self._shared_page if shares and self._shared_page else self._context.new_page()
        page.set_viewport_size(viewport or {"width": 1200, "height": 2200})
        if page is self._shared_page:
            page.evaluate("path => jupyterapp.commands.execute('docmanager:open', {path}).then(() => {})", name)
        else:
            route = f"lab/workspaces/{uuid.uuid4().hex}/tree" if app == "lab" else "notebooks"
            page.goto(f"{self._info['url']}{route}/{name}?token={self._info['token']}")
        notebook = Notebook(page, name, shares)
        if shares:
            self._shared_page = page
        return notebook

    def drop_shared_page(self):
        if self._shared_page:
            self._shared_page.close()
        self._shared_page = None


class Notebook:
    def __init__(self, page, name, shares_page):
        self.page, self.name, self.errors, self._shares_page = page, name, [], shares_page
        page.on("pageerror", lambda error: self.errors.append(str(error.stack)))
        self.card = page.locator(".cm-live .cm-card")
        self.saved_cards = page.locator(".cm-saved")
        self.status = self.card.locator("[data-slot=status]")
        page.wait_for_function(f"{KERNEL}?.connectionStatus === 'connected'", timeout=90_000)
        # A page that missed the kernel's first status hears no other until it asks.
        page.evaluate(f"() => {{ {KERNEL}.requestKernelInfo() }}")
        self.wait_until_idle()
        page.evaluate("() => jupyterapp.shell.collapseLeft?.()")

    def look_at(self, index):
        """From now on `card`, `status` and `button` mean that cell's."""
        self.card = self.output(index).locator(".cm-live .cm-card")
        self.status = self.card.locator("[data-slot=status]")

    def restart(self):
        """As Kernel > Restart does."""
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel().then(() => {})")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_function(f"{KERNEL}?.status === 'idle'", timeout=90_000)

    def wait_for_its_cells(self):
        """A subshell's answer makes the kernel look idle while a cell still runs."""
        expect(self.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
        self.wait_until_idle()

    def command(self, name, **args):
        self.page.evaluate("([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})", [name, args])

    def run(self, *indices, wait=True):
        for index in indices:
            self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
            if wait:
                self.command("notebook:run-cell")
            else:
                self.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-cell') }")

    def edit(self, index, source):
        cells = "jupyterapp.shell.currentWidget.content.model.cells"
        self.page.evaluate(f"([index, source]) => {cells}.get(index).sharedModel.setSource(source)", [index, source])

    def delete(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:delete-cell")

    def counts(self):
        return [text.strip("[]: ") for text in self.page.locator(".jp-InputPrompt").all_text_contents()]

    def save(self, folder):
        """Returns the file's text."""
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
        return (folder / self.name).read_text()

    def output(self, index):
        return self.page.locator(".jp-Cell").nth(index).locator(".jp-OutputArea")

    def button(self, name):
        return self.card.get_by_role("button", name=name)

    def close(self):
        self.page.evaluate("() => jupyterapp.serviceManager.sessions.refreshRunning()")
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        if self._shares_page:
            self.page.evaluate("() => jupyterapp.shell.currentWidget.dispose()")
        else:
            self.page.close()
