"""Shows reports, and keeps the newest one's live card and the fixes that it offers."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import convmagic
from convmagic.model.report import Fix, Report
from convmagic.notebook.display import Slot
from convmagic.probes import identity, install
from convmagic.probes.attempts import attempt
from convmagic.session.fix_history import ledger
from convmagic.session.fixer import Fixer
from convmagic.views.bug_report import bug_report
from convmagic.views.card import quiet_line, saved_card
from convmagic.views.fixes import Status
from convmagic.views.text import report_text

if TYPE_CHECKING:
    from convmagic.notebook.extension import Extension
    from convmagic.notebook.live_card import LiveCard


class Desk:
    def __init__(self, extension: "Extension") -> None:
        self._extension = extension
        self.card: LiveCard | None = None
        self.report: Report | None = None  # the one whose fixes are on offer
        self.offers: dict[str, Fix] = {}
        self.failed_cell: str | None = None
        self.fixer = Fixer(extension, self)
        self._mentioned: set[object] = set()

    def progress(self) -> Slot:
        return Slot(self._extension.publisher if self._extension.in_kernel else None)

    def show(self, report: Report, failed_cell: str | None = None, slot: Slot | None = None) -> None:
        convmagic._remember(report)
        twin_id = f"cm-twin-{os.urandom(6).hex()}"
        (slot or self.progress()).finish({"text/plain": report_text(report), "text/html": saved_card(report, twin_id)})
        if not report.evidence.here:
            return
        self.offers = {fix.id: fix for fix in report.fixes}
        if report.findings or report.evidence.plan:  # a clean set-up has nothing to click or watch
            self.close()
            self.report, self.failed_cell = report, failed_cell
            if self._extension.in_kernel and _live_card_is_wanted():
                attempt(self.open_card, report, twin_id)  # the saved card is complete without it

    def mention(self, report: Report) -> bool:
        """Shows one quiet line, unless the same problem has had one. Returns whether it did."""
        problem = (report.cause, frozenset((conv.result, conv.operands) for conv in report.evidence.convs))
        if problem in self._mentioned:
            return False
        self._mentioned.add(problem)
        convmagic._remember(report)
        self.progress().finish({"text/plain": f"convmagic: {report.summary}", "text/html": quiet_line(report)})
        if any(fix.automatic for fix in report.fixes):
            self.close()
            self.report, self.offers = report, {fix.id: fix for fix in report.fixes}
        return True

    def bug_report(self, report: Report) -> str:
        if report.evidence.here and report.evidence.install is None:
            report = replace(report, evidence=replace(report.evidence, install=attempt(install.read_install)))
        return bug_report(report, identity.private_words())

    def close(self) -> None:
        if self.card:
            attempt(self.card.close)
        self.card = None

    def tell(self, status: Status, phase: str | None = None) -> Status:
        if self.card:
            self.card.show_status(status, phase)
        return status

    def open_card(self, report: Report, twin_id: str, adopt: str | None = None) -> None:
        from convmagic.notebook.live_card import LiveCard

        self.card = LiveCard(
            self._extension.shell,
            report,
            is_busy=lambda: self._extension.busy,
            on_click=self.fixer.click,
            bug_report=lambda: self.bug_report(report),
            twin_id=twin_id,
            adopt=adopt,
        )
        if adopt is None:
            self._extension.publisher.publish(*self.card.bundle())
            if report.evidence.attempts and (entry := ledger.undoable):
                self.tell(Status("note", f"Applied earlier: {entry.title}.", can_undo=True))


def _live_card_is_wanted() -> bool:
    return os.environ.get("CONVMAGIC_LIVE_CARD", "").strip().lower() not in ("0", "false", "no", "off")
