"""The card in a real JupyterLab."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import fake_gpu, gallery

pytestmark = [pytest.mark.browser, pytest.mark.timeout(300), pytest.mark.xdist_group("lab")]

LOAD = "%load_ext convmagic\nfrom support import fake_gpu; fake_gpu.start_jax()"
FAIL = "fake_gpu.fail('headroom')"
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.mark.parametrize("app", ["lab", "notebook"])
@pytest.mark.soak
def test_from_a_failing_conv_to_a_cured_kernel(lab, open_notebook, app):
    notebook = open_notebook(
        LOAD, fake_gpu.training_cell(), f"import os; print(os.environ.get('{FRACTION}'))", FAIL, app=app
    )
    notebook.run(0, 1)
    expect(notebook.card).to_contain_text("JAX's pool took 105 GiB and left 3 MiB.")
    expect(notebook.card.locator(".cm-tensor").first).to_have_attribute("title", "f32[32,64,64,3]")
    expect(notebook.saved_cards).to_be_hidden()

    neighbour = notebook.card.locator("[data-part=process]")
    (lab.folder / "neighbour.txt").write_text(str(20 * 2**30))
    expect(neighbour).to_contain_text("34.4 GiB20 GiB")
    expect(notebook.card.locator(".cm-memory summary").first).to_contain_text(re.compile("^At failure: .*Free 3 MiB"))
    (lab.folder / "neighbour.txt").unlink()
    expect(neighbour).to_contain_text("34.4 GiB34.4 GiB")

    notebook.button("Restart with a smaller pool").dblclick()
    expect(notebook.status).to_contain_text(f"Restarted. In force: {FRACTION}=0.72")
    notebook.wait_until_idle()
    notebook.run(2, 0)
    expect(notebook.output(2)).to_contain_text("0.72")

    # A new card, in the new kernel, driven from the keyboard.
    (lab.folder / "neighbour.txt").write_text(str(fake_gpu.FULL_NEIGHBOUR + int(0.03 * fake_gpu.USABLE)))
    notebook.run(3)
    expect(notebook.output(3).locator(".cm-live")).to_contain_text("did not help")
    notebook.look_at(3)
    notebook.button("Restart with a pool that grows on demand").focus()
    notebook.page.keyboard.press("Enter")
    expect(notebook.status).to_contain_text("In force: XLA_PYTHON_CLIENT_PREALLOCATE=false")
    notebook.button("Restart and undo").click()
    expect(notebook.status).to_contain_text("XLA_PYTHON_CLIENT_PREALLOCATE is unset")
    notebook.run(0, 1)
    expect(notebook.page.locator(".jp-Dialog")).to_have_count(0)
    assert [stack for stack in notebook.errors if "blob:" in stack] == []  # anywidget loads card.js as a blob


@pytest.mark.soak
@pytest.mark.subshells
def test_a_click_during_a_cell_changes_nothing_and_memory_keeps_moving(lab, open_notebook):
    busy = "import os, time\nresult = 'kept'; print('has begun')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    notebook = open_notebook(LOAD, FAIL, busy, "time.sleep(1); print(result)")
    notebook.run(0, 1)
    expect(notebook.card.locator(".cm-now")).to_be_visible()
    notebook.run(2, wait=False)
    expect(notebook.output(2)).to_contain_text("has begun")
    (lab.folder / "neighbour.txt").write_text(str(9 * 2**30))
    expect(notebook.card.locator("[data-part=process]")).to_contain_text("9 GiB")
    notebook.button("Restart with a smaller pool").click()
    expect(notebook.status).to_contain_text("cell is running")
    expect(notebook.status).to_contain_text(f'os.environ["{FRACTION}"]')
    (lab.folder / "go").touch()
    notebook.run(3, 3)
    expect(notebook.output(3)).to_contain_text("kept")


def test_markup_stays_text_and_the_log_downloads(open_notebook):
    markup = "<img src=x onerror=window.hacked=1> $x$"
    cell = (
        f"import jax, jax.numpy as jnp\nglobals()[{markup!r}] = jnp.ones(2**20)\n"
        f"import os; os.write(2, b'E0101 10:00:00.000000 1 a.cc:1] {markup}\\n' * 50)\n"
        "@jax.named_scope('<img src=y>')\ndef conv(x, w):\n"
        f"    {markup!r}; "
        "return jax.lax.conv_general_dilated(x, w, (1, 1), 'SAME', None, None, ('NHWC', 'HWIO', 'NHWC'))\n"
        "jax.jit(conv)(jnp.ones((64, 1024, 1024, 1)), jnp.ones((1, 1, 1, 2**14))).block_until_ready()"
    )
    notebook = open_notebook("%load_ext convmagic", cell, viewport={"width": 420, "height": 2200})
    notebook.run(0, 1)
    expect(notebook.card.locator(".cm-arrays")).to_contain_text(markup)
    expect(notebook.card.locator(".cm-conv-name")).to_contain_text("<img src=y>")
    notebook.card.get_by_text("Log and traceback").click()
    expect(notebook.card.locator(".cm-log > pre")).to_contain_text(f"{markup}\n    [this line × 50]")
    with notebook.page.expect_download() as download:
        notebook.card.locator("[data-download=log]").click()
    assert Path(download.value.path()).read_text().count(f"a.cc:1] {markup}") == 50
    expect(notebook.page.locator(".cm-card img, .cm-card mjx-container")).to_have_count(0)
    assert notebook.card.evaluate("card => card.scrollWidth <= card.clientWidth")


LOG_BETWEEN_THE_TWINS = "from support import seams; seams.show_log_between_the_twins()\n"


@pytest.mark.soak
@pytest.mark.parametrize(
    "before",
    ["", pytest.param(LOG_BETWEEN_THE_TWINS, marks=pytest.mark.soak)],
    ids=["any order", "log between the twins"],
)
def test_a_reopened_notebook_shows_the_diagnosis_without_its_kernel(open_notebook, before):
    first = open_notebook(LOAD, before + fake_gpu.training_cell())
    first.run(0, 1)
    expect(first.card).to_be_visible()
    first.command("docmanager:save")
    first.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    reopened = open_notebook(name=first.name)
    saved = reopened.saved_cards
    complaint = reopened.page.get_by_text("model not found")
    expect(complaint).to_be_attached()
    expect(complaint).to_be_hidden()
    expect(saved).to_be_visible()
    for text in ("left 3 MiB", f'os.environ["{FRACTION}"] = "0.72"', "channels", "JAX's pool, idle", "record of"):
        expect(saved.get_by_text(text).first).to_be_visible()


@pytest.mark.soak
def test_all_text_is_readable_in_light_and_dark(open_notebook):
    notebook = open_notebook(LOAD, gallery.FAILURE, gallery.THE_REST, viewport={"width": 1000, "height": 12_000})

    def switch_to(theme):
        notebook.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(notebook.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)

    notebook.run(0, 1)
    expect(notebook.card.locator(".cm-now")).to_be_visible()
    gallery.assert_readable(notebook.page, gallery.FAILURE_PARTS)
    switch_to("Dark")
    gallery.assert_readable(notebook.page, gallery.FAILURE_PARTS)
    notebook.run(2)
    notebook.look_at(2)
    expect(notebook.status).to_contain_text("A status")
    gallery.assert_readable(notebook.page, gallery.OTHER_PARTS)
    switch_to("Light")
    gallery.assert_readable(notebook.page, gallery.OTHER_PARTS)


@pytest.mark.soak
def test_a_calls_convs_sort_and_a_bug_report_downloads(open_notebook):
    model = (
        "import jax\nS = jax.ShapeDtypeStruct\nconv = lambda x, w: jax.lax.conv(x, w, (1, 1), 'SAME')\n"
        "def net(x, small, large, last): return conv(conv(conv(x, small), large).astype(int), last)\n"
        "args = S((2, 3, 8, 8), 'f4'), S((4, 3, 1, 1), 'f4'), S((64, 4, 5, 5), 'f4'), S((1, 64, 1, 1), 'i4')"
    )
    notebook = open_notebook("%load_ext convmagic\nimport jax; jax.devices()", model, "%convcheck net(*args)")
    notebook.run(0, 1, 2)
    notebook.card.get_by_text("All 3 convs").click()
    layers = notebook.card.locator(".cm-conv-table tbody td:first-child")
    notebook.button("FLOPs").click()
    expect(layers).to_have_text(["args[2]", "args[3]", "args[1]"])
    notebook.button("FLOPs").click()
    expect(layers).to_have_text(["args[1]", "args[3]", "args[2]"])
    with notebook.page.expect_download() as download:
        notebook.button("bug report").click()
    assert "jnp.ones((1, 64, 1, 1), jnp.int32)" in Path(download.value.path()).read_text()


@pytest.mark.soak
def test_a_step_that_does_not_fit_is_drawn_and_a_click_fits_it(open_notebook):
    model = (
        "import jax, jax.numpy as jnp\nfrom support import seams; seams.set_ram(16 * 2**20)\n"
        "def loss(ws, x):\n    for w in ws: x = jnp.tanh(x @ w)\n    return x.sum()\n"
        "step = jax.jit(jax.grad(loss))\nws, x = [jnp.eye(32)] * 30, jnp.ones((16384, 32))"
    )
    notebook = open_notebook("%load_ext convmagic", model, "%convcheck step(ws, x)", "step(ws, x);")
    notebook.run(0, 1, 2)
    expect(notebook.card.get_by_role("img", name="The step's memory peaks at")).to_be_visible()
    expect(notebook.card.get_by_role("row").filter(has_text="jnp.tanh(x @ w)").first).to_be_visible()
    gallery.assert_readable(notebook.page, {"cm-limit-key", "cm-amounts"})
    label, picture = (notebook.card.locator(part).bounding_box() for part in (".cm-limit-key", ".cm-picture"))
    assert label["y"] + label["height"] <= picture["y"]
    (bar := notebook.card.locator(".cm-picture > span[title*='jnp.tanh(x @ w)']").first).hover()
    assert "line 4" in bar.evaluate("bar => getComputedStyle(bar, '::after').content")
    notebook.run(3)
    notebook.output(3).get_by_role("button", name="Make it fit").click()
    expect(notebook.output(3)).to_contain_text("now needs")
    expect(notebook.output(3)).to_contain_text("Cured")
    notebook.output(3).get_by_role("button", name="Undo", exact=True).click()
    expect(notebook.output(3)).to_contain_text("Undone: Make it fit")


def test_a_shape_card_copies_its_code_and_a_watch_stops_during_a_cell(lab, open_notebook):
    wrong = "import jax, numpy as np\njax.lax.conv(np.ones((2, 8, 8, 3)), np.ones((4, 3, 3, 3)), (1, 1), 'SAME')"
    busy = "import os, time\nprint('has begun')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    notebook = open_notebook(LOAD, wrong, "%convcheck --watch", "%convcheck --watch", busy)
    notebook.run(0, 1)
    notebook.button("Copy").first.click()
    expect(notebook.button("Copied")).to_be_visible()
    notebook.run(2, 3)
    stopped, watching = (notebook.output(at).locator(".cm-live") for at in (2, 3))
    expect(stopped.locator(".cm-now")).to_be_visible()
    notebook.run(4, wait=False)
    expect(notebook.output(4)).to_contain_text("has begun")
    stopped.get_by_role("button", name="Stop watching").click()
    (lab.folder / "neighbour.txt").write_text(str(9 * 2**30))
    expect(watching.locator("[data-part=process]")).to_contain_text("9 GiB")
    expect(stopped).to_contain_text("these readings are out of date")
    expect(stopped.locator("[data-part=process]")).to_contain_text("34.4 GiB")
    (lab.folder / "go").touch()
