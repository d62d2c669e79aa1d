"""From a failure to a trained model, on cards that stay true."""

import re

import nbformat
import pytest
from playwright.sync_api import expect
from support import fake_gpu

pytestmark = [pytest.mark.browser, pytest.mark.timeout(300), pytest.mark.xdist_group("back to training")]

LOAD = "%load_ext convmagic\nfrom support import fake_gpu, needs_room; fake_gpu.start_jax(); import jax; jax.devices();"
TRAIN = "needs_room.conv()\nprint('trained')"
IN_FORCE = "XLA_PYTHON_CLIENT_MEM_FRACTION=0.72"
LAPTOP = {"width": 1366, "height": 800}


def fix(notebook, title="Restart with a smaller pool"):
    notebook.button(title).click()
    expect(notebook.status).to_contain_text("Restarted. In force")
    notebook.wait_until_idle()


def assert_out_of_date(notebook):
    expect(notebook.status).to_contain_text("This card is out of date")
    expect(notebook.card).not_to_contain_text("In force")
    expect(notebook.card.locator(".cm-now, [data-action]:enabled")).to_have_count(0)


@pytest.mark.parametrize(
    "app", [pytest.param("lab", marks=pytest.mark.subshells), pytest.param("notebook", marks=pytest.mark.soak)]
)
def test_one_click_trains_and_the_kept_fix_outlasts_an_ordinary_restart(lab, open_notebook, app):
    loop = (
        "import os\nfrom tqdm.auto import trange\nfor at in trange(4):\n    print('at', at)\n"
        "    while at == 2 and not os.path.exists('go'): time.sleep(0.05)\nprint('trained' + '\\n.' * 100)"
    )
    cells = LOAD, "open('written', 'a').write('x');", f"{fake_gpu.training_cell(batch=2)}\n{loop}", "pass"
    notebook = open_notebook(*cells, app=app, viewport=LAPTOP)
    notebook.run(0, 1)
    notebook.command("notebook:move-cursor-down")
    notebook.command("notebook:run-cell-and-select-next")
    notebook.look_at(2)
    for part in (".cm-summary", ".cm-primary", ".cm-equation", ".cm-bar", ".cm-now"):
        expect(notebook.card.locator(part).first).to_be_in_viewport(ratio=1)
    assert notebook.card.bounding_box()["height"] < 530
    expect(notebook.output(2)).to_contain_text("The card above says what to do")

    expect(notebook.card.locator(".cm-now-legend")).to_contain_text("Free 3 MiB")

    notebook.button("Restart and run again").click()
    expect(notebook.output(2)).to_contain_text("at 2")
    expect(notebook.output(2).locator(".progress")).to_be_in_viewport()
    (lab.folder / "go").touch()
    expect(notebook.status).to_contain_text("Cured")
    expect(notebook.output(2)).to_contain_text("at 3\ntrained")
    expect(notebook.output(2)).not_to_contain_text("The card above")
    assert ((lab.folder / "written").read_text(), notebook.counts()) == ("xx", ["1", "2", "3", ""])

    expect(notebook.button("Keep for this notebook")).to_be_in_viewport()
    notebook.button("Keep for this notebook").focus()
    notebook.page.keyboard.press("Enter")
    expect(notebook.status).to_contain_text(f"Kept for {notebook.name}")
    expect(notebook.status).to_be_focused()
    saved = notebook.save(lab.folder)
    assert ("Kept for" in saved, "restart drops" in saved) == (True, False)
    notebook.restart()
    assert_out_of_date(notebook)
    notebook.command("notebook:run-all-cells")
    expect(notebook.output(0)).to_contain_text(f"as kept for this notebook: {IN_FORCE}")
    expect(notebook.output(2)).to_contain_text("trained")
    expect(notebook.card).to_have_count(0)
    assert [stack for stack in notebook.errors if "blob:" in stack] == []


@pytest.mark.soak
def test_earlier_cards_work_until_they_say_why_not_and_an_undo_brings_them_back(open_notebook):
    notebook = open_notebook(LOAD, TRAIN, f"{TRAIN}  # another", "%convcheck")
    notebook.run(0, 1, 2, 3)
    expect(notebook.output(3)).to_contain_text("checks passed")
    notebook.look_at(1)
    fix(notebook)
    notebook.look_at(2)
    expect(notebook.status).to_contain_text("this card's fixes are out of date")
    with notebook.page.expect_download():
        notebook.button("Download a bug report").click()

    notebook.button("Restart and undo").click()
    notebook.look_at(1)
    expect(notebook.status).to_contain_text("No fix's setting is in force")
    notebook.card.get_by_text("2 more fixes").click()
    fix(notebook, "Restart with a pool that grows on demand")

    notebook.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    for cell in (1, 2):
        notebook.look_at(cell)
        assert_out_of_date(notebook)


@pytest.mark.soak
def test_run_all_just_after_the_fix_leaves_no_cell_waiting_and_the_top_cell_takes_over(open_notebook):
    notebook = open_notebook(LOAD, TRAIN, "")
    notebook.run(0, 1)
    notebook.button("Restart with a smaller pool").click()
    expect(notebook.status).to_contain_text("Restarting")
    notebook.page.wait_for_timeout(700)  # into the old kernel's shutdown
    notebook.command("notebook:run-all-cells")
    expect(notebook.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)

    notebook.page.evaluate(
        "() => jupyterapp.shell.currentWidget.content.model.cells.get(1).sharedModel.updateSource(0, 0, 'lr = 1\\n')"
    )
    notebook.command("notebook:run-all-cells")
    notebook.look_at(0)
    expect(notebook.output(1)).to_contain_text("trained")
    expect(notebook.status).to_contain_text(IN_FORCE)
    expect(notebook.status).to_contain_text("os.environ")
    expect(notebook.button("Restart and undo")).to_be_enabled()
    expect(notebook.output(0)).not_to_contain_text("already loaded")

    notebook.page.evaluate(
        "() => jupyterapp.shell.currentWidget.content.model.cells.get(2).sharedModel.setSource('%convcheck --undo')"
    )
    notebook.command("notebook:clear-all-cell-outputs")  # so that no card calls the new kernel
    notebook.run(2)
    expect(notebook.output(2)).to_contain_text("Undone: Restart with a smaller pool")
    notebook.wait_until_idle()


@pytest.mark.soak
def test_a_fix_whose_cell_passed_after_an_edit_is_not_said_to_have_failed(open_notebook):
    notebook = open_notebook(LOAD, TRAIN, "fake_gpu.fail('headroom')")
    notebook.run(0, 1)
    fix(notebook)
    notebook.page.evaluate(
        "() => jupyterapp.shell.currentWidget.content.model.cells.get(1).sharedModel.setSource('needs_room.conv()')"
    )
    notebook.run(0, 1, 2)
    notebook.look_at(0)
    expect(notebook.status).to_contain_text("has run after an edit")
    notebook.look_at(2)
    expect(notebook.card).to_contain_text("Evidence")
    expect(notebook.card).not_to_contain_text("did not help")


@pytest.mark.soak
def test_a_download_during_a_cell_says_so_and_does_not_come_later(lab, open_notebook):
    notebook = open_notebook(LOAD, TRAIN, "import os, time\nwhile not os.path.exists('end'): time.sleep(0.05)")
    downloads = []
    notebook.page.on("download", lambda download: downloads.append(download))
    notebook.run(0, 1)
    notebook.run(2, wait=False)
    expect(notebook.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(1)
    for _ in range(3):
        notebook.button("Download a bug report").click(force=True)
    expect(notebook.card).to_contain_text("a cell is running")
    (lab.folder / "end").touch()
    notebook.wait_for_its_cells()
    notebook.button("Download a bug report").click()
    expect(notebook.card).to_contain_text("No file?")
    notebook.run(2)
    assert len(downloads) == 1


@pytest.mark.soak
@pytest.mark.subshells
def test_a_click_during_a_cell_leaves_the_buttons_and_can_be_repeated(lab, open_notebook):
    notebook = open_notebook(LOAD, TRAIN, "import os, time\nwhile not os.path.exists('done'): time.sleep(0.05)")
    notebook.run(0, 1)
    notebook.button("Restart and run again").click()
    expect(notebook.status).to_contain_text("Cured")
    notebook.wait_until_idle()
    notebook.run(2, wait=False)
    expect(notebook.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(1)
    unanswered = "^Cured.*did not answer, so nothing was changed"
    refused_by_a_subshell = "^A cell is running, so nothing changed"  # JupyterLab 4.5 reaches one during a cell
    for name in ("Restart and undo", "Keep for this notebook"):
        notebook.button(name).click()
        expect(notebook.card.locator("[aria-busy]")).to_have_count(0)
        expect(notebook.status.get_by_text("cell is running")).to_have_count(1)
        expect(notebook.status).to_contain_text(re.compile(f"{unanswered}|{refused_by_a_subshell}", re.DOTALL))
        expect(notebook.status).not_to_contain_text("paste")
    (lab.folder / "done").touch()
    notebook.wait_for_its_cells()
    notebook.button("Keep for this notebook").click()
    expect(notebook.status).to_contain_text(f"Kept for {notebook.name}")
    expect(notebook.status).not_to_contain_text("cell is running")


@pytest.mark.soak
def test_in_an_untrusted_notebook_each_fix_has_its_own_lines(lab, gpu_kernel, open_notebook):
    (html,) = gpu_kernel.run("fake_gpu.fail('headroom')").cards
    output = nbformat.v4.new_output("display_data", {"text/html": html})
    untrusted = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("train()", outputs=[output])])
    untrusted.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(untrusted, lab.folder / "untrusted.ipynb")
    notebook = open_notebook(name="untrusted.ipynb")
    expect(notebook.output(0).locator("style")).to_have_count(0)
    notebook.output(0).get_by_text("2 more fixes").click()
    code = notebook.output(0).locator("pre", has_text="_PREALLOCATE").bounding_box()
    title = notebook.output(0).get_by_text("Restart without a pool").bounding_box()
    assert title["y"] - (code["y"] + code["height"]) > 12


@pytest.mark.soak
def test_watching_shows_a_neighbour_come_and_leaves_a_failures_buttons_alone(lab, open_notebook):
    notebook = open_notebook(LOAD, TRAIN, "%convcheck --watch")
    notebook.run(0, 1, 2)
    notebook.look_at(2)
    (lab.folder / "neighbour.txt").write_text(str(9 * 2**30))
    expect(notebook.card.locator("[data-part=process]")).to_contain_text("9 GiB")
    expect(notebook.card.get_by_role("img", name="Others went from 34.4 GiB to 9 GiB")).to_be_visible()
    notebook.look_at(1)
    expect(notebook.button("Restart and run again")).to_be_enabled()
