// What the card knows of its kernel: whether it lives, whether it answers, and when it is back from a restart.

const HEARTBEAT_MS = 10_000;
const SILENCE_MS = 15_000;
const HELLO_MS = 500;
const HELLO_BACKOFF = 1.5; // the calls queue up, and the first click on the new kernel waits behind them all
const RESTART_MS = 45_000;
const ENDED = ["restarting", "autorestarting", "terminating", "dead"];

function send(model, message) {
  try {
    model.send(message);
  } catch {
    // An exported page has no kernel. The time limits tell the user.
  }
}

/** JupyterLab and Notebook know when a kernel ends. Returns whether this front end does. */
function watchKernel(model, signal, onGone) {
  const kernel = model.widget_manager?.kernel;
  if (!kernel?.statusChanged?.connect || !kernel.disposed?.connect) return false;
  const onStatus = (_, status) => ENDED.includes(status) && onGone();
  kernel.statusChanged.connect(onStatus);
  kernel.disposed.connect(onGone);
  signal.addEventListener("abort", () => {
    kernel.statusChanged.disconnect(onStatus);
    kernel.disposed.disconnect(onGone);
  });
  return true;
}

/**
 * Tells the kernel whether anyone can see the card, so that it polls only then.
 * `onSilence` is given the time of its last word if it has stopped, and null when it speaks again.
 */
function reportSight(model, root, view, panel, signal, onSilence) {
  let onScreen = false;
  let unanswered = false;
  let lastWord = Date.now();
  let dueSince = Date.now();
  const report = async () => {
    dueSince = Date.now();
    if (["restarting", "gone"].includes(model.get("phase"))) return;
    const sight = signal.aborted || document.hidden ? "gone" : onScreen ? "on-screen" : "off-screen";
    unanswered = true;
    send(model, { type: "watch", view, sight, page: !signal.aborted && Boolean(await panel()) });
  };
  const observer = new IntersectionObserver((entries) => {
    onScreen = entries.at(-1).isIntersecting;
    report();
  });
  observer.observe(root);
  document.addEventListener("visibilitychange", report, { signal });
  const heartbeat = setInterval(() => unanswered || document.hidden || report(), HEARTBEAT_MS);
  const listener = setInterval(() => {
    if (Date.now() - Math.max(lastWord, dueSince) > SILENCE_MS) onSilence(new Date(lastWord));
  }, 1000);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    clearInterval(heartbeat);
    clearInterval(listener);
    report();
  });
  const heard = (isAnswer) => {
    unanswered &&= !isAnswer;
    lastWord = Date.now();
    onSilence(null);
  };
  return { report, heard };
}

/** The browser is not told of convmagic's restart, so it calls until the new kernel answers. */
function awaitRestart(model, onTimeout) {
  const started = Date.now();
  let due = 0;
  const timer = setInterval(() => {
    const waited = Date.now() - started;
    if (waited >= RESTART_MS) {
      clearInterval(timer);
      onTimeout();
    } else if (waited >= due) {
      due = waited * HELLO_BACKOFF;
      send(model, { type: "hello" });
    }
  }, HELLO_MS);
  return timer;
}

