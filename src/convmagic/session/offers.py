"""The reports whose fixes can be asked for, and whether each of them still holds."""

from dataclasses import dataclass, field

from convmagic.model.cell_runs import CellRun, Request, Trail
from convmagic.model.fix import Env, Fix, SetVariables
from convmagic.model.report import Report
from convmagic.model.status import Status
from convmagic.session.front_end import Card

SETTINGS_CHANGED = "A fix has changed the settings since, so this card's fixes are out of date."
CELL_PASSED = "The cell that failed has run since, so it needs no fix."
CHECKED_AGAIN = "A later check has found otherwise, so this card's fixes are out of date."


@dataclass(eq=False)
class Offer:
    report: Report | None  # None: its card only says what is in force
    settings: Env  # what fixes had set when it was made
    trail: Trail = field(default_factory=Trail)
    request: Request = field(default_factory=dict)  # of the cell that shows it
    card: Card | None = None
    status: Status | None = None  # what its card says
    ended: str | None = None  # why, once no undo can bring its fixes back
    passed: CellRun | None = None  # the cell that its card says has run
    withdrawn: set[str] = field(default_factory=set)  # ids of fixes

    @property
    def subject(self) -> str | None:
        """What a check was about."""
        evidence = self.report.evidence if self.report else None
        if evidence is None or evidence.origin != "check":
            return None
        return f"{evidence.plan.call} {evidence.plan.imagined}" if evidence.plan else "the set-up"

    @property
    def cell_id(self) -> str | None:
        """Of the cell that failed. Running it again clears this card from the page."""
        return self.trail.failed.cell_id if self.report and self.trail.failed else None

    def lapse(self, settings: Env) -> str | None:
        """Why its fixes do not hold under these settings, if they do not."""
        if not (self.report and any(fix.automatic for fix in self.report.fixes)):
            return None
        return self.ended or (SETTINGS_CHANGED if settings != self.settings else None)

    def fixes(self, settings: Env) -> dict[str, Fix]:
        if self.report is None or self.lapse(settings):
            return {}
        return {fix.id: fix for fix in self.report.fixes if fix.id not in self.withdrawn}

    def narrow_to(self, newer: "Offer") -> None:
        """Withdraws the fixes that a later check of the same thing has not found again."""
        again = newer.fixes(newer.settings)
        own = self.fixes(self.settings).values()
        self.withdrawn |= {fix.id for fix in own if fix.id not in again or again[fix.id].action != fix.action}
        if not self.fixes(self.settings):
            self.ended = self.ended or CHECKED_AGAIN

    def outlive_kernel(self) -> None:
        """Only settings mean the same in a new one."""
        fixes = self.report.fixes if self.report else ()
        self.withdrawn |= {fix.id for fix in fixes if fix.automatic and not isinstance(fix.action, SetVariables)}

    def tell(self, status: Status | None, settings: Env) -> None:
        self.status = status
        if self.card:
            self.card.tell(status, list(self.fixes(settings)), lapsed=bool(self.lapse(settings)))
