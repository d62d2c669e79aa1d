"""Every card that is still live, kept true as the settings change."""

from collections.abc import Iterator
from dataclasses import replace

from convmagic.model.cell_runs import CellRun
from convmagic.model.status import Status, describe
from convmagic.probes.attempts import attempt
from convmagic.session.fix_history import FixHistory
from convmagic.session.keeping import Keeping
from convmagic.session.offers import CELL_PASSED, Offer

_MOST_OFFERS = 8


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
        """The newest that has this fix."""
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
        """Where news goes that no card asked for: the newest that has had any."""
        return next((offer for offer in reversed(self._offers) if offer.status), None)

    def tell(self, offer: Offer | None, status: Status) -> Status:
        if offer:
            self._retell(offer, status)
        return status

    def announce(self, offer: Offer | None, status: Status) -> Status:
        """For a change to what is in force or kept, which outdates what the other cards say."""
        for other in self:
            if other is not offer and (other.status or other.lapse(self._history.settings())):
                self._retell(other, self._aside(other))
        return self.tell(offer, status)

    def cell_passed(self, run: CellRun) -> list[Offer]:
        """Returns those whose failed cell it is. A later --fix would throw away what the cell has made."""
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
        return Status("note", lapse, (standing.headline,), can_undo=standing.can_undo, keeping=standing.keeping)

    def _retell(self, offer: Offer, status: Status | None) -> None:
        offer.tell(status, self._history.settings())
