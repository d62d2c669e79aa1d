"""A kernel's state: its last report, the fixes on offer, and those that were applied."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from convmagic.diagnosis.earlier_fixes import overwrite_warnings
from convmagic.model.fix import Env, Status, describe, env_lines
from convmagic.model.report import Report
from convmagic.notebook.cells import CellLog, CellRun
from convmagic.notebook.fixes import handover
from convmagic.notebook.fixes.applying import Applying
from convmagic.notebook.fixes.board import Board, Offer
from convmagic.notebook.fixes.handover import Handover
from convmagic.notebook.fixes.history import KEPT, FixHistory
from convmagic.notebook.fixes.keeping import Keeping, applied_line
from convmagic.notebook.front_end import FrontEnd
from convmagic.notebook.live_card import CardAddress
from convmagic.notebook.rerun import choosing
from convmagic.notebook.rerun.choosing import PageCell, Rerun, RerunOptions, Trail
from convmagic.notebook.rerun.question import last_lines
from convmagic.notebook.rerun.replay import RunCell
from convmagic.notebook.rerun.running import Progress
from convmagic.views.text import printable, status_text
from convmagic.watching.host import Host
from convmagic.watching.source import UserCode


class Session:
    def __init__(
        self, shell: Any, host: Host, front_end: FrontEnd, cells: CellLog, earlier: "Session | None" = None
    ) -> None:
        """`earlier` is this kernel's session from before the extension was reloaded."""
        self._shell, self._front_end, self._cells = shell, front_end, cells
        self._host = host
        self.last_report: Report | None = earlier.last_report if earlier else None
        self.history: FixHistory = earlier.history if earlier else FixHistory()
        self.keeping = Keeping(shell, self.history, cells)
        self.board = Board(self.history, self.keeping)
        self.restart = handover.Restart(shell, front_end, cells)
        self._applying = Applying(
            shell,
            host,
            front_end,
            cells,
            self.history,
            self.board,
            self.keeping,
            self.restart,
            self._revise,
            self._run_again,
        )
        self._for_the_page: tuple[Rerun, Offer | None] | None = None  # until it calls, and the card that asked
        self._rerunning: tuple[Progress, Offer | None] | None = None
        self._mentioned: set[object] = set()
        self._unannounced: tuple[str, Offer | None] | None = None  # and the card that says it too
        self._known_overwrites: Env = {}

    @property
    def is_rerunning(self) -> bool:
        return self._rerunning is not None

    # Showing

    def show(self, report: Report, failed: bool = False) -> None:
        """`failed` says that it is the running cell's failure."""
        evidence, trail = report.evidence, choosing.trail(self._cells, failed)
        self.last_report = report
        if (evidence.has_buttons and (report.findings or evidence.plan)) or (
            evidence.origin == "watch" and evidence.gpus
        ):
            self._show_live(report, trail)
            return
        self._front_end.show(report, None, False)  # nothing to click or watch
        if evidence.here:
            self.board.checked(self._offer(report, trail))

    def mention(self, report: Report) -> bool:
        """Shows one line, unless nothing is wrong or the same problem has had one. Returns whether it did."""
        problem = (report.cause, frozenset((conv.result, conv.operands) for conv in report.evidence.convs))
        if not report.findings or problem in self._mentioned:
            return False
        self._mentioned.add(problem)
        report = self.last_report = replace(report, checks=())  # the user asked for no check
        self._front_end.show_line(report)
        if any(fix.automatic for fix in report.fixes):
            self.board.add(self._offer(report, choosing.trail(self._cells, False)))
        return True

    def loaded_again(self) -> bool:
        """Shows the fixes in force when `%load_ext` runs again, as under Run All. Returns whether it has spoken."""
        env = self.history.settings_in_force()
        if self.is_rerunning or not env:
            return self.is_rerunning
        if all(entry.fix == KEPT for entry in self.history.entries) and self.keeping.is_kept():
            _say(applied_line(env))
            return True
        self._unannounced = None
        self._show_status(self.board.standing(), Trail())
        return True

    def apply_kept(self, file: Path, in_a_cell: bool) -> None:
        if line := self.keeping.apply(file):
            if in_a_cell:
                _say(line)
            else:
                self._unannounced = printable(f"convmagic: {line}"), None

    def close(self) -> None:
        for offer in self.board:
            self.board.remove(offer, "convmagic was unloaded, so this card is out of date.")

    # Commands

    def apply(self, fix_id: str, again: RerunOptions | None = None, offer: Offer | None = None) -> Status | None:
        """With `again` it runs the cells again. None means that the card now asks about them."""
        offer = offer or self.board.offering(fix_id)
        if offer and (fix := offer.fixes(self.history.settings()).get(fix_id)):
            return self._applying.apply(offer, fix, again)
        if again and (offer := next((o for o in self.board if o.status and o.status.retry == fix_id), None)):
            return self._applying.retry(offer, again)
        if self.history.in_force(fix_id):
            return Status("done", f"{fix_id} is already in force. Nothing changed.")
        return self.board.refusal(fix_id)

    def command(self, name: str, offer: Offer | None = None) -> Status:
        """Fit, undo, keep or forget."""
        if name == "fit":
            return self._applying.fit_calls(self.board.offering("recompute")) or self.board.standing()
        offer = offer or self.board.latest()
        if name == "undo":
            return self._applying.undo(offer)
        status = self.keeping.keep() if name == "keep" else self.keeping.forget()
        return self.board.announce(offer, status) if status.tone == "done" else status

    def click(self, offer: Offer, action: str, options: RerunOptions) -> None:
        if self.restart.is_coming:
            return
        if action == "page":
            self._page_called(offer, options.page or ())
            return
        status: Status | None
        kind, _, fix_id = action.partition(":")
        lines = fix.lines if (fix := offer.fixes(self.history.settings()).get(fix_id)) else None
        try:
            if self._front_end.is_busy() or (self._rerunning and self._rerunning[0].at):
                details = ("Click again when it ends.",)
                status = Status("refused", "A cell is running, so nothing changed.", details, lines)
            elif kind in ("undo", "keep", "forget"):
                status = self.command(kind, offer)
            elif kind == "retry" and offer.status and offer.status.retry:
                status = self._applying.retry(offer, options)
            else:
                status = self.apply(fix_id, options if kind == "rerun" else None, offer)
        except Exception as error:
            status = Status("refused", f"That failed: {error}", lines=lines)
        if status is None:
            return
        if status.tone == "refused" and (before := offer.status):  # its buttons stay, for the next try
            status = replace(
                before, tone=status.tone, headline=status.headline, details=status.details, lines=status.lines
            )
        self.board.tell(offer, status)
        self.restart.set_off_if_due(self.board)

    # Cells

    def cell_began(self, source: str) -> None:
        self.keeping.yield_to(source)
        if (run := self._cells.running) is None:
            return
        if self._for_the_page:
            self._await_page(None)  # the user has taken over
        if self._rerunning:
            progress, asker = self._rerunning
            if not progress.cell_began(run):
                self._rerunning = None
            elif progress.rerun.origin != "page":
                said = f"Running again: {progress.place}…"
                self.board.tell(asker, Status("working", said, ("To stop, interrupt the kernel.",)))

    def cell_finished(self, run: CellRun | None, error: BaseException | None) -> BaseException | None:
        """`run` is None for a front end's own cell, whose output nobody sees. Returns what ends a rerun."""
        self.restart.set_off_if_due(self.board)
        if run is None:
            return None
        if self._unannounced:
            (text, offer), self._unannounced = self._unannounced, None
            if not (offer and offer.card and offer.card.answered):
                print(text)
        ending = None
        if self._rerunning:
            progress = self._rerunning[0]
            ending = progress.cell_ended(error)
            if progress.outcome and progress.rerun.origin == "page":
                self._end_rerun()
        elif not error and (cure := self._cure(run)):
            self.board.announce(*cure)
        known, self._known_overwrites = self._known_overwrites, self.history.overwritten()
        if (lost := self._known_overwrites) != known:
            self._tell_overwritten(lost)
        return ending

    def _cure(self, run: CellRun, *details: str) -> tuple[Offer | None, Status] | None:
        """What to say, and where, if a fix was meant to cure this cell."""
        meant, offers = self.history.cell_passed(run), self.board.cell_passed(run)
        if meant is None:
            return None
        # After an edit, or without the setting, the fix may have had no part in it.
        headline = "Cured: the cell that failed has run."
        if meant.source != run.source or self.history.overwritten():
            headline = f"The cell that failed has run{' after an edit' * (meant.source != run.source)}."
        env = self.history.settings_in_force()
        status = self.keeping.in_force(headline, *details, *([f"In force: {describe(env)}"] if env else []))
        latest = self.board.latest()
        if where := latest if latest and latest.report is None else next(reversed(offers), latest):
            where.passed = run
        return where, status

    def _tell_overwritten(self, lost: Env) -> None:
        status = self.board.standing()
        if lost:
            warnings = overwrite_warnings(lost, UserCode(self._host).assignments())
            headline = f"This cell changed {', '.join(lost)}, which a fix had set. The fix was:"
            status = Status("refused", headline, warnings, env_lines(lost))
            if lost.items() <= self.keeping.kept().items():
                status = Status("note", f"This cell's {', '.join(lost)} overrides what is kept for this notebook.")
            print(status_text(status))
            status = replace(status, headline=status.headline.replace("This cell", "A later cell"))
        self.board.announce(self.board.latest(), status)

    # After a restart

    def resume(self) -> None:
        """In a kernel that a fix has just restarted: checks the settings, tells the old cards, and runs the cells."""
        if (state := self.restart.take_over()) is None:
            return
        self.history.entries, asker = list(state.entries), None
        for handed in state.offers:
            self.board.add(offer := handover.revived(handed))
            asker = offer if handed.asked else asker
            if handed.widget_id:
                address = CardAddress(handed.widget_id, handed.twin_id)
                on_click = partial(self.click, offer)
                offer.card = self._front_end.adopt(offer.report, on_click, offer.trail.can_rerun, address)
                offer.status = Status("note", "")  # whatever it said is out of date
        status = self._restarted(state, asker)
        rerun = state.rerun if status.tone == "done" else None
        if rerun and rerun.origin == "page":
            self._await_page((rerun, asker))
            rerun = None
        self._unannounced = None if rerun else (status_text(status), asker)

        async def go_on(run: RunCell) -> None:
            self.board.announce(asker, status)  # only now is the front end sure to listen
            if rerun:
                print(status_text(await self._run_here(rerun, run, asker)))
            elif not state.clicked:
                print(status_text(Status("done", status.headline) if self._for_the_page else status))

        self._front_end.go_on(state.request, go_on)

    def _restarted(self, state: Handover, asker: Offer | None) -> Status:
        actual = {name: os.environ.get(name) for name in state.expected_env}
        next_step = "Run the notebook again from the top."
        if actual != state.expected_env:
            details = ("A start-up script changed it. Put these lines in the first cell:",)
            return Status("refused", f"Restarted, but {describe(actual)}.", details, env_lines(state.expected_env))
        if state.undone:
            return self._applying.undone(state.undone, actual, next_step)
        warnings = overwrite_warnings(actual, asker.report.evidence.assignments if asker and asker.report else ())
        return self.keeping.in_force(f"Restarted. In force: {describe(actual)}", *warnings, next_step)

    # Running again

    def _run_again(self, rerun: Rerun, asker: Offer) -> None:
        async def go_on(run: RunCell) -> None:
            print(status_text(await self._run_here(rerun, run, asker)))

        if rerun.origin == "page":
            self._await_page((rerun, asker))
        else:
            self._front_end.go_on(self._cells.request() if self._front_end.is_busy() else asker.request, go_on)

    def _await_page(self, due: tuple[Rerun, Offer | None] | None) -> None:
        self._for_the_page = due
        for offer in self.board:
            if offer.card:
                offer.card.want_page(due[0].tab if due else "")

    def _page_called(self, caller: Offer, page: tuple[PageCell, ...]) -> None:
        if self._for_the_page is None or caller.card is None:
            return
        rerun, asker = self._for_the_page
        self._await_page(None)
        try:
            rerun = choosing.confirmed_by(page, rerun)
        except choosing.CannotRerun as reason:
            self.board.tell(asker or caller, self._stopped(f"{reason}, so no cell ran."))
            return
        self._rerunning, self._unannounced = (Progress(rerun, self._shell, self._cells.files), asker), None
        caller.card.run_on_page(rerun.cells)

    async def _run_here(self, rerun: Rerun, run: RunCell, asker: Offer | None) -> Status:
        def hear(text: str) -> None:
            if asker and asker.card:
                asker.card.show_unsaved(last_lines(text))

        progress = Progress(rerun, self._shell, self._cells.files)
        self._rerunning = progress, asker
        try:
            for cell in rerun.cells:
                if progress.outcome is None:
                    hear("")
                    await run(cell, cell is rerun.cells[-1], hear)
        except KeyboardInterrupt as interrupt:  # between two cells
            progress.stop(interrupt)
        if progress.outcome and progress.outcome[0]:
            hear("")
        self._rerunning = progress, asker
        return self._end_rerun()

    def _end_rerun(self) -> Status:
        """Gives the verdict: under the cell that ran last if the page ran it, since the card has gone from there."""
        assert self._rerunning is not None
        (progress, asker), self._rerunning = self._rerunning, None
        passed, how_far = progress.outcome or (False, f"Stopped at {progress.place}.")
        last, notes = progress.rerun.last, progress.notes()
        ran = last._replace(source=progress.cell.source)
        # A card of this run has the next step.
        fails_again = any(
            offer.trail.failed and (offer.trail.failed.began or 0) >= progress.began for offer in self.board
        )
        cure = None
        if passed:
            self._cells.note_load()  # if the cells did not load convmagic, they will not in an ordinary run either
            cure = self._cure(ran, how_far, *notes)
        standing = self.board.standing()
        status = replace(standing, headline=how_far, details=(*notes, standing.headline, *standing.details))
        if cure:
            status = cure[1]
        elif not passed:
            status = replace(status, tone="refused") if fails_again else self._stopped(how_far, *notes)
        if progress.rerun.origin == "page" and not fails_again:
            self._show_status(status, asker.trail if asker else Trail()).passed = ran if cure else None
            return status
        return self.board.announce(asker, status)

    def _stopped(self, headline: str, *details: str) -> Status:
        standing = self.board.standing()
        retry = self.history.entries[-1].fix if standing.undo_restarts else None
        return replace(
            standing,
            tone="refused",
            headline=headline,
            details=(*details, standing.headline),
            lines=None,
            keeping=None,
            retry=retry,
        )

    # Offers

    def _offer(self, report: Report | None, trail: Trail) -> Offer:
        return Offer(report, self.history.settings(), trail, self._cells.request())

    def _show_status(self, status: Status, trail: Trail) -> Offer:
        self.board.add(offer := self._offer(None, trail))
        offer.card = self._front_end.show_status(status, partial(self.click, offer))
        self.board.announce(offer, status)
        return offer

    def _show_live(self, report: Report, trail: Trail) -> None:
        self.board.add(offer := self._offer(report, trail))
        offer.card = self._front_end.show(report, partial(self.click, offer), trail.can_rerun)
        if report.evidence.attempts and (entry := self.history.undoable):
            self.board.tell(offer, Status("note", f"Applied earlier: {entry.title}.", can_undo=True))

    def _revise(self, offer: Offer, report: Report) -> None:
        """Puts a fuller report in the place of an offer's."""
        self.last_report = report
        if offer.card and not self._front_end.is_busy():  # a click has no cell to show a new card in
            offer.report = report
            offer.card.redraw(report)
        else:
            self._show_live(report, offer.trail)


def _say(line: str) -> None:
    print(printable(f"convmagic: {line}"))
