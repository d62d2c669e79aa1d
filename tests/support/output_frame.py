"""Pages that stand in for Colab's output frame and VS Code's output area, wired to a real kernel.

They have what is publicly known of each: its colours, its sandbox, and how it treats widgets and links.
Playwright answers their requests, so nothing listens and nothing goes out.
"""

import json
import sys
from functools import cache
from pathlib import Path

from support.kernel import WIDGET, wait_for

_PAGE, _FRAME = "https://notebook.test/", "https://outputs.test/"
_SANDBOX = "allow-scripts allow-same-origin allow-forms"
_COLAB = """
html { --colab-primary-text-color: #212121; --colab-primary-surface-color: #fff; }
html[theme=dark] { --colab-primary-text-color: #d5d5d5; --colab-primary-surface-color: #383838; }
body { color: var(--colab-primary-text-color); background: var(--colab-primary-surface-color); }
:root { --jp-widgets-color: var(--colab-primary-text-color); }
"""
_VSCODE = """
html { --vscode-editor-foreground: #3b3b3b; --vscode-editor-background: #fff; }
html[theme=dark] { --vscode-editor-foreground: #ccc; --vscode-editor-background: #1f1f1f; }
body { color: var(--vscode-editor-foreground); background: var(--vscode-editor-background); }
.cell-output-ipywidget-background { background: white !important; }
"""
# name -> (its style, the frame's attributes, the most that it grows)
HOSTS = {
    "colab": (_COLAB, f'sandbox="{_SANDBOX} allow-downloads" allow=""', 1000),
    "vscode": (_VSCODE, f'sandbox="{_SANDBOX}" allow="clipboard-write"', 100_000),
    "no-downloads": (_COLAB, f'sandbox="{_SANDBOX}" allow=""', 1000),
}


@cache
def widgets_stylesheet():
    """ipywidgets ships it only inside a bundle, whose source map holds each file's own source map."""
    bundle = json.loads(Path(sys.prefix, "share/jupyter/nbextensions/jupyter-js-widgets/extension.js.map").read_text())
    modules = {Path(name).name: text for name, text in zip(bundle["sources"], bundle["sourcesContent"], strict=True)}
    maps = (modules[f"{name}.css"] for name in ("materialcolors", "labvariables", "widgets-base"))
    css = "".join(json.JSONDecoder().raw_decode(text.partition('"sourcesContent":')[2])[0][0] for text in maps)
    assert "--jp-content-font-color1: black" in css
    return css


class OutputFrame:
    """One cell's outputs. Messages pass between the widget and the kernel only during `until`."""

    def __init__(self, browser, host, kernel, cell):
        style, attributes, height = HOSTS[host]
        self._kernel, self._widget = kernel, None
        self.page = browser.new_page(viewport={"width": 900, "height": 1000})
        self.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        script = Path(__file__).with_suffix(".js").read_text()
        pages = {
            _PAGE: f'<body style="margin:0"><iframe src="{_FRAME}" {attributes} '
            f'style="display:block;border:0;width:100%;height:min(100vh,{height}px)"></iframe>',
            _FRAME: f"<style>{widgets_stylesheet()}</style><style>{style}</style>"
            f'<body data-host="{host}"><script>{script}</script>',
        }
        self.page.route(
            "https://**",
            lambda route: route.fulfill(
                content_type="text/html; charset=utf-8", body=f"<!doctype html>{pages.get(route.request.url, '')}"
            ),
        )
        self.page.goto(_PAGE)
        self.frame = self.page.frame(url=_FRAME)
        self.card = self.frame.locator(".cm-live .cm-card")
        for data in (output.get("data", {}) for output in cell.outputs):
            if WIDGET in data:
                self._widget = data[WIDGET]["model_id"]
                self.frame.evaluate("state => showWidget(state)", kernel.widgets[self._widget])
            elif data.get("text/html"):
                self.frame.evaluate("html => showHtml(html)", data["text/html"])

    def set_theme(self, theme):
        self.frame.evaluate("theme => document.documentElement.setAttribute('theme', theme)", theme)

    def button(self, name):
        return self.card.get_by_role("button", name=name, exact=True).first

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def until(self, condition):
        return wait_for(lambda: self._exchange() or condition())

    def _exchange(self):
        self._kernel.until(lambda: True)
        heard, self._kernel.custom_messages[:] = list(self._kernel.custom_messages), []
        state = self._kernel.widgets[self._widget]
        for message in self.frame.evaluate("([state, heard]) => exchange(state, heard)", [state, heard]):
            self._kernel.tell(self._widget, **message)
