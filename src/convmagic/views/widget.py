"""The live card's model. js/card.js describes the messages."""

import anywidget
from traitlets import List, Unicode

from convmagic.views.markup import asset


class CardWidget(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = asset("kernel_link.js") + asset("page.js") + asset("card.js")  # anywidget takes one module
    _css = asset("card.css")

    # Front ends save these with the notebook, so the log is not among them.
    card = Unicode().tag(sync=True)
    status = Unicode().tag(sync=True)
    memory = Unicode().tag(sync=True)
    widget_id = Unicode().tag(sync=True)  # anywidget does not tell a view its own
    twin_id = Unicode().tag(sync=True)
    offered = List(Unicode()).tag(sync=True)  # the ids of the fixes whose buttons work
    page_wanted = Unicode().tag(sync=True)  # the tab that is to send its cells, or "any"
    # ready; restarting; spent while its fixes are out of date; or gone, with its kernel
    phase = Unicode("ready").tag(sync=True)
