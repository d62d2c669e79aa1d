// The inside of output_frame.py's frame: outputs, and as much of a widget manager as anywidget gives a module.

const inVsCode = document.body.dataset.host === "vscode";
const outbox = [];
const listeners = new Set();
let state = {};

function add(parent, name, properties) {
  return parent.appendChild(Object.assign(document.createElement(name), properties));
}

function showHtml(innerHTML) {
  add(document.body, "div", { innerHTML });
}

async function showWidget(firstState) {
  state = firstState;
  const output = add(document.body, "div", { className: inVsCode ? "cell-output-ipywidget-background" : "" });
  add(document.head, "style", { textContent: state._css });
  const module = await import(URL.createObjectURL(new Blob([state._esm], { type: "text/javascript" })));
  const model = {
    get: (name) => state[name],
    send: (message) => outbox.push(message),
    on: (event, handler) => listeners.add({ event, handler }),
    off: (_, handler) => listeners.forEach((listener) => listener.handler === handler && listeners.delete(listener)),
  };
  module.default.render({ model, el: add(output, "div", {}) });
}

/** Takes the kernel's state and messages, and gives those that wait for the kernel. */
function exchange(newState, messages) {
  const emit = (name, value) => listeners.forEach(({ event, handler }) => event === name && handler(value));
  const changed = Object.keys(newState).filter((name) => String(newState[name]) !== String(state[name]));
  state = newState;
  for (const name of changed) emit(`change:${name}`);
  for (const message of messages) emit("msg:custom", message);
  return outbox.splice(0);
}

// VS Code saves a file itself, from a click on a link that reaches the body.
const savedFiles = {};
document.body.addEventListener("click", async (event) => {
  const link = event.target.closest("a[href^='blob:']");
  if (!inVsCode || !link) return;
  event.preventDefault();
  savedFiles[link.download] = await (await fetch(link.href)).text();
});
