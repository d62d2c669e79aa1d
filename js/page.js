// The notebook around a card, in JupyterLab and Notebook 7: reads its cells, and runs them.
//
// JupyterLab's commands act on whichever notebook and cell are active when they run, which the user may change during
// the restart. So this goes to the card's own notebook, and calls what those commands call: CodeCell.execute.

/** The notebook's panel, or null where the page is out of reach. */
async function findPanel(model, el) {
  try {
    const views = await Promise.all(Object.values((await model.widget_manager.get_model(model.get("widget_id"))).views));
    let widget = views.find((view) => view.el.contains(el)).luminoWidget;
    while (!(widget.sessionContext && widget.content?.model?.cells)) widget = widget.parent;
    return codeCells(widget).every((cell) => cell.constructor.execute) ? widget : null;
  } catch {
    return null;
  }
}

function codeCells(panel) {
  return panel.content.widgets.filter((cell) => cell.model.type === "code");
}

/** With unsaved edits. */
function readPage(panel) {
  return codeCells(panel).map(({ model }) => ({
    id: model.sharedModel.getId(),
    source: model.sharedModel.getSource(),
    may_fail: Boolean(model.getMetadata("tags")?.includes("raises-exception")),
  }));
}

/** Queues them all at once, as Run All does, so the kernel drops the rest at the first error. */
async function runCells(panel, ids) {
  const notebook = panel.content;
  const cells = codeCells(panel).filter(({ model }) => ids.includes(model.sharedModel.getId()));
  const following = new AbortController();
  const movedOn = watchUser(following.signal);
  const metadata = { deletedCells: notebook.model.deletedCells, recordTiming: notebook.notebookConfig?.recordTiming };
  const replies = await Promise.allSettled(
    cells.map((cell) => cell.constructor.execute(cell, panel.sessionContext, metadata)),
  );
  const ran = cells.filter((_, at) => ["ok", "error"].includes(replies[at].value?.content.status));
  for (const cell of cells) if (!ran.includes(cell) && !cell.isDisposed) cell.model.executionState = "idle";

  // The verdict is the last output of the last cell that ran.
  const last = ran.at(-1);
  if (last && !movedOn() && !last.isDisposed) await notebook.scrollToCell(last, "end");
  for (const delay of [200, 400, 900]) {
    await new Promise((resolve) => setTimeout(resolve, delay));
    if (!movedOn()) [...(last?.node.querySelectorAll(".cm-live") ?? [])].at(-1)?.scrollIntoView({ block: "nearest" });
  }
  following.abort();
}

/** Returns a function that says whether the user has scrolled, clicked or typed since. */
function watchUser(signal) {
  let movedOn = false;
  for (const event of ["wheel", "touchmove", "keydown", "pointerdown"]) {
    document.addEventListener(event, () => (movedOn = true), { signal, capture: true, passive: true, once: true });
  }
  return () => movedOn;
}
