"""Everything that convmagic draws, put on show in a kernel, and the measure of how well it reads."""

from pathlib import Path

from support import fake_gpu, seams

LEAST_CONTRAST = 4.5
# Cells, each with the parts that a measurement after it must have met.
FAILURE = fake_gpu.training_cell()
FAILURE_PARTS = {"cm-live", "cm-fix", "cm-snippet", "cm-tensor", "cm-now", "cm-log"}
THE_REST = (
    "import jax\nS = jax.ShapeDtypeStruct\nconv = lambda x, w: jax.lax.conv(x, w, (1, 1), 'SAME')\n"
    "fake_gpu.set_neighbour(0)\n"
    "%convcheck conv(S((2, 3, 8, 8), 'i4'), S((4, 3, 1, 1), 'i4'))\n"
    "fake_gpu.set_neighbour(None)\n"
    "from support import gallery; gallery.show_the_rest(get_ipython())"
)
OTHER_PARTS = {
    *("cm-live", "cm-saved", "cm-quiet", "cm-xla-log", "cm-conv-table", "cm-badge", "cm-warning"),
    *("cm-note", "cm-working", "cm-done", "cm-refused", "cm-passed", "cm-failed", "cm-skipped", "cm-running"),
    *("cm-ok", "cm-problem", "cm-undiagnosed", "cm-fix", "cm-tensor", "cm-device"),
}


def show_the_rest(shell):
    """After a call's check: each status on its live card, and each tone of saved card."""
    from IPython.display import display

    seams.show_every_status()
    display(*seams.rare_views(fake_gpu.recording("headroom")[0]))
    shell.run_line_magic("convcheck", "--example headroom")


def assert_readable(frame, parts):
    measured = frame.evaluate(Path(__file__).with_name("contrast.js").read_text())
    unseen = parts - {name for text in measured for name in text["classes"]}
    assert not unseen, unseen
    print(f"least contrast of {len(measured)} texts: {min(text['ratio'] for text in measured):.2f}")
    faint = {(round(text["ratio"], 2), *text["classes"][:2]) for text in measured if text["ratio"] < LEAST_CONTRAST}
    assert not faint, sorted(faint)
