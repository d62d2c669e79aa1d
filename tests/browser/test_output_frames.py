"""The card in pages that stand in for Colab and VS Code."""

from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import fake_gpu, gallery
from support.kernel import Kernel
from support.output_frame import OutputFrame

pytestmark = [pytest.mark.browser, pytest.mark.timeout(300), pytest.mark.xdist_group("frames")]

RECORD = "E0101 10:00:00.000000 1 a.cc:1] <b>again</b>\n"
FAIL = f"import os; os.write(2, {RECORD.encode()!r} * 50); fake_gpu.fail('headroom')"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    fake_gpu.add_to_startup(folder)
    kernel = Kernel(folder, like_colab=True, JAX_PLATFORMS="cpu")
    try:
        kernel.ok("%load_ext convmagic\nfrom support import fake_gpu; fake_gpu.start_jax()")
        yield kernel
    finally:
        kernel.close()


@pytest.fixture
def show(browser, kernel):
    def show(host, cell):
        kernel.custom_messages.clear()  # such as the last card's notice to retire
        return OutputFrame(browser, host, kernel, cell)

    yield show
    for context in browser.contexts:
        context.close()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("code", "parts"),
    [(gallery.FAILURE, gallery.FAILURE_PARTS), (gallery.THE_REST, gallery.OTHER_PARTS)],
    ids=["failure", "the rest"],
)
def test_all_text_is_readable_in_light_and_dark(kernel, show, code, parts):
    cell = kernel.run(code)
    for host in ("colab", "vscode"):
        output = show(host, cell)
        if "cm-now" in parts:
            output.until(output.card.locator(".cm-now").count)
            expect(output.frame.locator(".cm-saved")).to_be_hidden()
            output.button("Download a bug report").click()
            output.until(output.card.locator(".cm-download").count)
            output.button("Restart with a smaller pool").evaluate("button => { button.disabled = true }")
        for theme in ("light", "dark"):
            output.set_theme(theme)
            gallery.assert_readable(output.frame, parts)


@pytest.mark.parametrize("host", ["colab", "vscode"])
def test_copy_and_the_downloads_work(kernel, show, host):
    output = show(host, kernel.run(FAIL))
    assert output.frame.evaluate("document.featurePolicy.allowsFeature('clipboard-write')") == (host == "vscode")
    output.card.locator(".cm-by-hand summary").first.click()
    output.button("Copy").click()
    expect(output.button("Copied")).to_be_visible()
    assert output.clipboard() == 'import os\nos.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.72"'

    downloads = []
    output.page.on("download", lambda download: downloads.append(download))

    def files():
        from_the_browser = {file.suggested_filename: Path(file.path()).read_text() for file in downloads}
        return from_the_browser | output.frame.evaluate("savedFiles")

    output.card.get_by_text("Log and traceback").click()
    expect(output.card.locator(".cm-log > pre")).to_contain_text("<b>again</b>\n    [this line × 50]")
    output.button("Download").click()
    assert output.until(lambda: files().get("convmagic.log")).count(RECORD) == 50
    output.button("Download a bug report").click()
    assert output.until(lambda: files().get("convmagic-report.md")).startswith("### Diagnosis")


def test_where_both_are_blocked_the_card_says_what_to_do(kernel, show):
    output = show("no-downloads", kernel.run(FAIL))
    output.frame.evaluate("() => { document.execCommand = () => false }")  # as in a browser that has dropped it
    output.button("Download a bug report").click()
    output.until(output.card.get_by_text("No file?").count)
    output.card.get_by_text("No file?").click()
    output.card.locator(".cm-download").get_by_role("button", name="Copy").click()
    output.card.get_by_role("button", name="Press Ctrl+C").wait_for()
    output.page.keyboard.press("Control+C")
    assert output.clipboard().startswith("### Diagnosis")


@pytest.mark.soak
def test_while_the_kernel_is_busy_the_log_still_shows_and_downloads(kernel, show):
    output = show("colab", kernel.run(FAIL))
    request = kernel.start("import time\nwhile not os.path.exists('go'): time.sleep(0.05)")
    output.card.get_by_text("Log and traceback").click()
    expect(output.card.locator(".cm-log > pre")).to_contain_text("[this line × 50]")
    with output.page.expect_download() as download:
        output.button("Download").click()
        output.until(output.card.get_by_text("with its repeats counted").count)
    assert "[this line × 50]" in Path(download.value.path()).read_text()
    output.button("Download a bug report").click()
    output.until(output.card.get_by_text("Only that kernel can write the file").count)
    (kernel.folder / "go").touch()
    kernel.finish(request)


def test_without_its_saved_twin_the_card_asks_the_kernel_for_the_log(kernel, show):
    output = show("colab", kernel.run(FAIL))
    output.frame.locator(".cm-saved").evaluate("twin => twin.remove()")
    output.card.get_by_text("Log and traceback").click()
    log = output.card.locator(".cm-log > pre")
    expect(log).to_contain_text("The kernel has the log")
    output.until(lambda: "<b>again</b>\n    [this line × 50]" in log.text_content())


def test_a_card_whose_kernel_is_silent_says_so_until_it_speaks(kernel, show):
    output = show("colab", kernel.run(FAIL))
    output.until(output.card.locator(".cm-now").count)
    output.frame.evaluate("() => { const now = Date.now; Date.now = () => now() + 60_000 }")
    expect(output.card).to_contain_text("The kernel has not answered since")
    output.until(lambda: not output.card.locator(".cm-silence").count())


def test_a_long_restart_queues_few_calls_and_ends_with_what_to_do(kernel, show):
    output = show("colab", kernel.run(FAIL))
    output.until(output.card.locator(".cm-now").count)
    output.page.clock.install()
    output.frame.evaluate("exchange({ ...state, phase: 'restarting' }, [])")
    output.page.clock.run_for(46_000)
    expect(output.card).to_contain_text("The restart was not confirmed")
    assert 5 <= output.frame.evaluate("outbox.filter(message => message.type === 'hello').length") <= 12
