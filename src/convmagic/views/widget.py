"""The live card's model. js/card.js describes the messages."""

import anywidget
from traitlets import Unicode

from convmagic.views.markup import asset


class CardWidget(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = asset("card.js")
    _css = asset("card.css")

    # Front ends save these with the notebook, so the log is not among them.
    card = Unicode().tag(sync=True)
    status = Unicode().tag(sync=True)
    memory = Unicode().tag(sync=True)
    twin_id = Unicode().tag(sync=True)
    phase = Unicode("ready").tag(sync=True)  # ready, restarting, or spent once its fixes are out of date
