// The live card. Python draws all of it; this file fills the slots and carries clicks.
//
// To the kernel:   watch {view, sight}, hello, ask {click}, act {action, token}, log, folded-log, bug-report
// From the kernel: heard, token {token, click}, acted {fresh}, retire, and log, folded-log or bug-report {text}

const HEARTBEAT_MS = 10_000;
const ANSWER_MS = 3_000;
const HELLO_MS = 500;
const RESTART_MS = 45_000;

const NO_ANSWER = [
  "The kernel did not answer, so nothing was changed.",
  "Either a cell is running, or this card belongs to an earlier kernel. Click again when the kernel " +
    "is idle, or restart it yourself and paste the fix's lines.",
];
const NOT_CONFIRMED = [
  "The restart was not confirmed.",
  "Restart the kernel yourself, and run these lines before JAX does anything:",
];
const FILE_NAMES = { log: "convmagic.log", "bug-report": "convmagic-report.md" };
const SILENT = "The kernel did not answer: a cell is running, or this card belongs to an earlier kernel.";
const LOG_PENDING = "The kernel has the log. It shows here once no cell is running, unless that kernel is gone.";

function element(name, className, text) {
  return Object.assign(document.createElement(name), { className, textContent: text ?? "" });
}

function send(model, message) {
  try {
    model.send(message);
  } catch {
    // An exported page has no kernel. The time limits tell the user.
  }
}

/** Shows a problem that only the browser knows of, with a copy of the lines to paste. */
function showProblem(slot, [headline, detail], snippet) {
  const box = element("div", "cm-status cm-refused");
  const first = element("p", "");
  first.append(element("b", "", headline));
  box.append(first, element("p", "", detail));
  if (snippet) box.append(snippet.cloneNode(true));
  slot.replaceChildren(box);
}

async function copy(button) {
  const lines = button.parentElement.querySelector("pre");
  try {
    await navigator.clipboard.writeText(lines.textContent);
    button.textContent = "Copied";
  } catch {
    // A frame that is denied the clipboard may still copy what is selected.
    getSelection().selectAllChildren(lines);
    if (!document.execCommand?.("copy")) {
      button.textContent = /Mac|iP/.test(navigator.platform) ? "Press ⌘C" : "Press Ctrl+C";
      return;
    }
    button.textContent = "Copied";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

/** Says under a download's button how it went, in place of what was said before. */
function showBelow(button, ...children) {
  const row = button.parentElement;
  if (row.nextElementSibling?.matches(".cm-download")) row.nextElementSibling.remove();
  const note = Object.assign(element("div", "cm-download"), { role: "status" });
  note.append(...children);
  row.after(note);
}

function download(button, text, remark) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  const link = Object.assign(document.createElement("a"), { href, download: FILE_NAMES[button.dataset.download] });
  // VS Code saves the file only if the click reaches the body.
  document.body.append(link);
  link.click();
  link.remove();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);

  // A sandbox blocks a download without telling the page, so the way around it is always offered.
  const copyButton = Object.assign(element("button", "cm-small", "Copy"), { type: "button" });
  copyButton.dataset.copy = "";
  const snippet = element("div", "cm-snippet");
  snippet.append(Object.assign(element("pre", "", text), { tabIndex: 0 }), copyButton);
  const fold = element("details", "");
  fold.append(element("summary", "", "No file? Some front ends block downloads. Copy the text from here."), snippet);
  showBelow(button, ...(remark ? [element("p", "cm-warning", remark)] : []), fold);
}

function sortBy(header) {
  const table = header.closest("table");
  const direction = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
  for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const key = ({ cells }) => cells[header.cellIndex].dataset.value ?? cells[header.cellIndex].textContent;
  const order = new Intl.Collator(undefined, { numeric: true });
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort((a, b) => direction * order.compare(key(a), key(b))));
}

/** Tells the kernel whether anyone can see the card, so that it polls only then. */
function reportSight(model, root, signal) {
  const view = Math.random().toString(36).slice(2);
  let onScreen = false;
  let unanswered = false;
  const report = () => {
    if (model.get("phase") === "restarting") return;
    const sight = signal.aborted || document.hidden ? "gone" : onScreen ? "on-screen" : "off-screen";
    unanswered = true;
    send(model, { type: "watch", view, sight });
  };
  const observer = new IntersectionObserver((entries) => {
    onScreen = entries.at(-1).isIntersecting;
    report();
  });
  observer.observe(root);
  document.addEventListener("visibilitychange", report, { signal });
  const heartbeat = setInterval(() => unanswered || document.hidden || report(), HEARTBEAT_MS);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    clearInterval(heartbeat);
    report();
  });
  return { report, heard: () => (unanswered = false) };
}

/** The browser is not told of the restart, so it calls until the new kernel answers. */
function awaitRestart(model, onTimeout) {
  const started = Date.now();
  const timer = setInterval(() => {
    if (Date.now() - started < RESTART_MS) return send(model, { type: "hello" });
    clearInterval(timer);
    onTimeout();
  }, HELLO_MS);
  return timer;
}

function render({ model, el }) {
  const lifetime = new AbortController();
  const root = element("div", "cm-live");
  root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes Enter and Space for itself
  const hideTwin = element("style", "", `.${CSS.escape(model.get("twin_id"))} { display: none !important }`);
  document.head.append(hideTwin);
  el.append(root);

  const slot = (name) => root.querySelector(`[data-slot="${name}"]`);
  const sight = reportSight(model, root, lifetime.signal);
  let log = null;
  // The hidden twin already has the log on this page, and needs no kernel.
  const savedLog = () => document.querySelector(`.${CSS.escape(model.get("twin_id"))} .cm-log > pre`)?.textContent;
  let click = null;
  let restartTimer = null;

  const showStatus = () => (slot("status").innerHTML = model.get("status"));
  const showMemory = () => model.get("memory") && slot("memory") && (slot("memory").innerHTML = model.get("memory"));
  const showPhase = () => {
    const phase = model.get("phase");
    root.dataset.phase = phase;
    for (const button of root.querySelectorAll('[data-action^="fix:"]')) {
      if (phase !== "ready" && button.matches(":focus")) slot("status").focus({ preventScroll: true });
      button.disabled = phase !== "ready";
    }
    clearInterval(restartTimer);
    if (phase !== "restarting") return;
    restartTimer = awaitRestart(model, () =>
      showProblem(slot("status"), NOT_CONFIRMED, slot("status").querySelector(".cm-snippet")),
    );
  };

  const showLog = () => {
    log.textContent = savedLog() ?? LOG_PENDING;
    if (log.textContent === LOG_PENDING) send(model, { type: "folded-log" });
  };
  const downloadWithoutKernel = (button) => {
    const text = button.dataset.download === "log" && savedLog();
    if (text) download(button, text, `${SILENT} So the file has the log as shown here, with its repeats counted.`);
    else showBelow(button, element("p", "cm-warning", `${SILENT} Only that kernel can write the file, when it is idle.`));
  };

  const releaseButton = () => {
    const { button, timer } = click;
    clearTimeout(timer);
    button.removeAttribute("aria-busy");
    click = null;
    return button;
  };
  const endClick = (answered) => {
    if (!click) return;
    const button = releaseButton();
    if (button.dataset.download) downloadWithoutKernel(button);
    else if (answered) showStatus();
    else showProblem(slot("status"), NO_ANSWER, button.closest(".cm-fix")?.querySelector(".cm-snippet"));
  };
  // A download asks first as well, or its file would arrive an hour later, when a cell ends.
  const awaited = new Map(); // the buttons whose text the kernel is writing, by its kind
  const continueClick = (token) => {
    const { action, download: kind } = click.button.dataset;
    clearTimeout(click.timer);
    if (kind) awaited.set(kind, releaseButton());
    send(model, kind ? { type: kind } : { type: "act", action, token });
  };
  const startClick = (button) => {
    if (click || (model.get("phase") === "restarting" && !button.dataset.download)) return;
    button.setAttribute("aria-busy", "true");
    click = { button, id: Math.random(), timer: setTimeout(() => endClick(false), ANSWER_MS) };
    send(model, { type: "ask", click: click.id });
  };
  const retire = () => {
    lifetime.abort();
    clearInterval(restartTimer);
    hideTwin.remove();
    root.remove();
  };

  root.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (!button) return;
    if ("copy" in button.dataset) copy(button);
    else if ("sort" in button.dataset) sortBy(button.closest("th"));
    else startClick(button);
  });

  const showCard = () => {
    root.innerHTML = model.get("card");
    log = root.querySelector(".cm-log > pre");
    log?.parentElement.addEventListener("toggle", showLog, { once: true });
    showStatus();
    showMemory();
    showPhase();
  };

  const handlers = {
    "change:card": showCard,
    "change:status": showStatus,
    "change:memory": showMemory,
    "change:phase": () => (showPhase(), sight.report()),
    "msg:custom": (message) => {
      if (message.type === "heard") sight.heard();
      else if (message.type === "folded-log") log.textContent = message.text;
      else if (message.type === "retire") retire();
      else if (message.type === "acted" && click?.button.dataset.action) endClick(message.fresh);
      else if (message.type === "token" && message.click === click?.id) continueClick(message.token);
      else if (awaited.has(message.type)) {
        download(awaited.get(message.type), message.text);
        awaited.delete(message.type);
      }
    },
  };
  for (const [event, handler] of Object.entries(handlers)) {
    model.on(event, handler);
    lifetime.signal.addEventListener("abort", () => model.off(event, handler));
  }
  showCard();
  return retire;
}

export default { render };
