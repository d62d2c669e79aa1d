"""The question before cells run again. It shows their text, so it is sent to the page and never saved."""

from convmagic.model.units import duration, plural
from convmagic.notebook.rerun.choosing import PlannedCell, Rerun
from convmagic.views.markup import Html, tag

SIDE_EFFECTS = "Their side effects happen again: files are written, downloads repeated, and runs logged."
EDITS_UNSEEN = (
    "This page cannot be read, so each cell runs as it last ran, in the order in which they first ran. "
    "Later edits, moves and deletions are not seen."
)


def last_time(cell: PlannedCell) -> str:
    run = cell.last_run
    if run is None:
        return "never ran"
    if run.seconds is None:
        said = "failed" if run.error else "ran before convmagic was loaded"
    else:
        ended = {None: "took", "KeyboardInterrupt": "interrupted after"}.get(run.error, "failed after")
        said = f"{ended} {duration(run.seconds)}"
    return f"{said}, edited since" if run.source != cell.source else said


def announcement(rerun: Rerun) -> list[str]:
    """What a typed command says of the cells. It shows none of their text, since its output is saved."""
    if rerun.origin == "page":
        return [f"After the restart, the page runs its cells up to {rerun.last.name}. {SIDE_EFFECTS}"]
    listed = [f"    {cell.name}  ({last_time(cell)})" for cell in rerun.cells]
    unseen = [EDITS_UNSEEN] if rerun.origin == "history" else []
    return [f"After the restart, these cells run again. {SIDE_EFFECTS}", *listed, *unseen]


def question(rerun: Rerun, action: str, notes: list[str]) -> Html:
    def row(at: int, cell: PlannedCell) -> Html:
        box = tag("input", type="checkbox", checked=True, disabled=cell is rerun.cells[-1], value=str(at))
        text = tag("pre.output", cell.source, tabindex="0")
        in_full = cell.concern or rerun.origin == "history"
        return tag(
            "div.cell",
            tag("label", box, " ", tag("b", cell.name), " ", tag("span.aside", last_time(cell))),
            tag("p.warning", cell.concern) if cell.concern else None,
            text if in_full else tag("details", tag("summary", tag("code", cell.source.strip().split("\n")[0])), text),
        )

    concerns = sum(bool(cell.concern) for cell in rerun.cells)
    headline = f"Look at {plural(concerns, 'cell')} first." if concerns else "Run these cells again?"
    go_on = "Restart and run the ticked cells" if rerun.restarts else "Make it fit, and run this cell"
    return tag(
        "div.status.question",
        tag("p", tag("b", f"{headline} Nothing has changed yet.")),
        tag("p", EDITS_UNSEEN) if rerun.origin == "history" else None,
        tag("div.cells", [row(at, cell) for at, cell in enumerate(rerun.cells)]),
        [tag("p", note) for note in notes],
        tag("p.aside", f"Untick a cell to leave it out. {SIDE_EFFECTS}") if rerun.restarts else None,
        tag(
            "p.action",
            tag("button", go_on, type="button", data_action=action, data_yes=rerun.digest),
            tag("button", "Cancel", type="button", data_cancel=True),
        ),
        role="group",
        aria_label="Cells to run again",
    )


def last_lines(text: str) -> Html:
    lines = [line[:200] for line in text.rstrip().split("\n")[-6:]]
    return tag("div.status", tag("pre.output", "\n".join(lines))) if text.strip() else Html("")
