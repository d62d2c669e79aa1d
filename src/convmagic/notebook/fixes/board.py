"""Every card that is still live, with the fixes that it offers, kept true as the settings change."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from convmagic.model.fix import Env, Fix, SetVariables, Status, describe
from convmagic.model.report import Report
from convmagic.notebook.cells import CellRun, Request
from convmagic.notebook.fixes.history import FixHistory
from convmagic.notebook.fixes.keeping import Keeping
from convmagic.notebook.live_card import LiveCard
from convmagic.notebook.rerun.choosing import Trail
from convmagic.probes.attempts import attempt

SETTINGS_CHANGED = "A fix has changed the settings since, so this card's fixes are out of date."
CELL_PASSED = "The cell that failed has run since, so it needs no fix."
CHECKED_AGAIN = "A later check has found otherwise, so this card's fixes are out of date."
_MOST_OFFERS = 8


@dataclass(eq=False)
class Offer:
    report: Report | None  # None: its card only says what is in force
    settings: Env  # what fixes had set when it was made
    trail: Trail = field(default_factory=Trail)
    request: Request = field(default_factory=dict)  # of the cell that shows it
    card: LiveCard | None = None
    status: Status | None = None  # what its card says
    ended: str | None = None  # why, once no undo can bring its fixes back
    passed: CellRun | None = None  # the cell that its card says has run
    withdrawn: set[str] = field(default_factory=set)  # ids of fixes

    @property
    def subject(self) -> str | None:
        """What its check was about, by which a later check of the same thing is known."""
        evidence = self.report.evidence if self.report else None
        if evidence is None or evidence.origin != "check":
            return None
        return f"{evidence.plan.call} {evidence.plan.imagined}" if evidence.plan else "the set-up"

    @property
    def cell_id(self) -> str | None:
        """The id of the cell that failed. Running that cell again clears this card from the page."""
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
        """Withdraws all fixes but settings, since only those mean the same in a new kernel."""
        fixes = self.report.fixes if self.report else ()
        self.withdrawn |= {fix.id for fix in fixes if fix.automatic and not isinstance(fix.action, SetVariables)}


class Board:
    def __init__(self, history: FixHistory, keeping: Keeping) -> None:
        self._history, self._keeping = history, keeping
        self._offers: list[Offer] = []

    def __iter__(self) -> Iterator[Offer]:
        """The oldest first."""
        return iter(list(self._offers))

    def checked(self, offer: Offer) -> None:
        """Withdraws what earlier checks of the same thing found, and this one does not."""
        for older in self:
            if offer.subject and older.subject == offer.subject:
                older.narrow_to(offer)
                self._retell(older, self._aside(older) if older.ended else older.status)

    def add(self, offer: Offer) -> None:
        self.checked(offer)
        failed = offer.trail.failed if offer.report else None
        for older in self:
            if (offer.report is None and older.report is None) or (offer.cell_id and older.cell_id == offer.cell_id):
                self.remove(older, "A newer card has taken this one's place.")
            elif failed and older.passed and older.passed.is_same_cell(failed):
                older.passed = older.ended = None
                self._retell(older, self._aside(older))
        self._offers.append(offer)
        if len(self._offers) > _MOST_OFFERS:
            self.remove(self._offers[0], f"Only the newest {_MOST_OFFERS} cards stay live, so this one is out of date.")

    def remove(self, offer: Offer, reason: str) -> None:
        self._offers.remove(offer)
        if offer.card:
            attempt(offer.card.close, reason)

    def offering(self, fix_id: str) -> Offer | None:
        """The newest offer that has this fix."""
        return next((o for o in reversed(self._offers) if fix_id in o.fixes(self._history.settings())), None)

    def refusal(self, fix_id: str) -> Status:
        settings = self._history.settings()
        had = (o for o in reversed(self._offers) if o.report and fix_id in (fix.id for fix in o.report.fixes))
        why = next((reason for offer in had if (reason := offer.lapse(settings))), None)
        offered = ", ".join({fix: None for offer in reversed(self._offers) for fix in offer.fixes(settings)})
        offered = offered or "nothing, until you run %convcheck or a cell fails"
        headline = f"{fix_id} is not on offer. Nothing changed. On offer: {offered}."
        return Status("refused", headline, (why,) if why else ())

    def latest(self) -> Offer | None:
        """The newest offer that shows a status. News that belongs to no card goes there."""
        return next((offer for offer in reversed(self._offers) if offer.status), None)

    def tell(self, offer: Offer | None, status: Status) -> Status:
        if offer:
            self._retell(offer, status)
        return status

    def announce(self, offer: Offer | None, status: Status) -> Status:
        """Tells one card of a change to what is in force or kept, and brings the others up to date."""
        for other in self:
            if other is not offer and (other.status or other.lapse(self._history.settings())):
                self._retell(other, self._aside(other))
        return self.tell(offer, status)

    def cell_passed(self, run: CellRun) -> list[Offer]:
        """Returns this cell's offers, and ends them unless an edit removed a call. A --fix would lose its work."""
        theirs = [
            offer for offer in self if offer.report and offer.trail.failed and offer.trail.failed.is_same_cell(run)
        ]
        for offer in theirs:
            if offer.fixes(self._history.settings()) and not (offer.trail.failed or run).has_lost_a_call(run):
                offer.ended, offer.passed = CELL_PASSED, run
                self._retell(offer, Status("done", CELL_PASSED))
        return theirs

    def standing(self) -> Status:
        env = self._history.settings_in_force()
        return self._keeping.in_force(f"In force: {describe(env)}" if env else "No fix's setting is in force.")

    def _aside(self, offer: Offer) -> Status:
        standing, lapse = self.standing(), offer.lapse(self._history.settings())
        if offer.report is None:
            return standing
        if lapse is None:
            return replace(standing, tone="note")
        return replace(standing, tone="note", headline=lapse, details=(standing.headline,), lines=None)

    def _retell(self, offer: Offer, status: Status | None) -> None:
        offer.status, settings = status, self._history.settings()
        if offer.card:
            offer.card.tell(status, list(offer.fixes(settings)), lapsed=bool(offer.lapse(settings)))
