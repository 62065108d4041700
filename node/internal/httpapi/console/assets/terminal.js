// A shell in a sandbox, drawn from a Screen.

import { bytesOf, lines, route, send } from "./api.js";
import { h, note, show } from "./dom.js";
import { sequenceFor } from "./keys.js";
import { Screen } from "./screen.js";
import { report } from "./work.js";

const rows = 24;
const shell = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";
const palette = "1c1917 e5645f 7fbf6a d9b44a 6aa1e0 c586d6 5cbfbf d6d3d1 78716c ff8a84 a2e08c f5d36b 8fbfff e3a8f2 86e3e3 fff".split(" ");

function colour(value) {
  if (Array.isArray(value)) return `rgb(${value.join(" ")})`;
  if (value < 16) return `#${palette[value]}`;
  if (value >= 232) return colour(new Array(3).fill(8 + 10 * (value - 232)));
  return colour([36, 6, 1].map((step) => Math.floor((value - 16) / step) % 6).map((level) => level && 55 + 40 * level));
}

function span({ text, style, cursor }) {
  const element = h("span", { class: cursor && "cursor" }, text);
  const pair = [style.color ?? 7, style.background ?? 0].map(colour);
  if (style.inverse) pair.reverse();
  Object.assign(element.style, {
    color: pair[0],
    backgroundColor: pair[1],
    fontWeight: style.bold ? "bold" : "",
    fontStyle: style.italic ? "italic" : "",
    opacity: style.faint ? 0.6 : "",
    textDecoration: style.underline ? "underline" : "",
  });
  return element;
}

function row(cells, cursorAt) {
  const runs = [];
  cells.forEach(({ text, style }, x) => {
    const [last, cursor] = [runs.at(-1), x === cursorAt];
    if (last?.style === style && !last.cursor && !cursor) last.text += text;
    else runs.push({ text, style, cursor });
  });
  return h("div", {}, runs.map(span));
}

// typist sends input in order, one request at a time.
function typist(signal, path) {
  let waiting = "";
  let sending = false;
  return async (text) => {
    if (waiting.length < 1e6) waiting += text;
    if (sending) return;
    sending = true;
    while (waiting && path() && !signal.aborted) {
      const body = waiting;
      waiting = "";
      await send(`${path()}/input`, { method: "POST", body, signal }).catch(report);
    }
    sending = false;
  };
}

function listen(input, screen, type) {
  const flush = (event) => {
    if (event.isComposing) return;
    type(input.value);
    input.value = "";
  };
  input.addEventListener("input", flush);
  input.addEventListener("compositionend", flush);
  input.addEventListener("keydown", (event) => {
    const sequence = event.isComposing ? undefined : sequenceFor(event, screen.modes.applicationKeys);
    if (sequence === undefined) return;
    event.preventDefault();
    type(sequence);
  });
  input.addEventListener("paste", (event) => {
    event.preventDefault();
    const text = event.clipboardData.getData("text").replaceAll("\x1b", "").replace(/\r?\n/g, "\r");
    type(screen.modes.bracketedPaste ? `\x1b[200~${text}\x1b[201~` : text);
  });
}

// painter returns a function that has the screen drawn before the next frame.
function painter(screen, view, history, live) {
  let due = false;
  const draw = () => {
    const following = view.scrollTop + view.clientHeight >= view.scrollHeight - 8;
    history.append(...screen.scrolledOff.splice(0).map((cells) => row(cells)));
    while (history.childElementCount > 1000) history.firstChild.remove();
    const cursorAt = (y) => (screen.modes.cursor && y === screen.y ? Math.min(screen.x, screen.cols - 1) : undefined);
    show(live, screen.lines.map((cells, y) => row(cells, cursorAt(y))));
    if (following) view.scrollTop = view.scrollHeight;
    due = false;
  };
  return () => {
    if (!due) requestAnimationFrame(draw);
    due = true;
  };
}

export async function terminalTab(signal, id, content) {
  const input = h("textarea", { "aria-label": "Terminal", autocapitalize: "off", spellcheck: "false" });
  const [history, live, ruler] = [h("div"), h("div"), h("span", { class: "ruler" }, "m".repeat(10))];
  const onclick = () => getSelection().isCollapsed && input.focus({ preventScroll: true });
  const view = h("div", { class: "terminal", onclick }, ruler, history, live, input);
  show(content, view, note("Leaving this tab ends the shell. Shift-Tab moves the focus out of it."));
  const fit = () => Math.max(Math.floor((10 * live.clientWidth) / ruler.getBoundingClientRect().width) || 80, 20);

  let process;
  const type = typist(signal, () => process);
  const screen = new Screen(fit(), rows, type);
  const [paint, decoder] = [painter(screen, view, history, live), new TextDecoder()];
  listen(input, screen, type);
  input.focus({ preventScroll: true });
  const resize = () => {
    if (!process || fit() === screen.cols) return;
    screen.resize(fit());
    send(`${process}/resize`, { json: { cols: screen.cols, rows }, signal });
  };
  addEventListener("resize", resize, { signal });
  signal.addEventListener("abort", () => {
    if (process) send(`${process}/signal`, { json: { signal: "HUP" }, keepalive: true }).catch(() => {});
  });

  const json = { shell, stdin: true, terminal: { cols: screen.cols, rows }, env: { TERM: "xterm-256color" } };
  for await (const event of lines(route`sandboxes/${id}/exec/stream`, { json, signal })) {
    if (event.process) {
      process = route`sandboxes/${id}/processes/${event.process.id}`;
      type("");
    }
    if (event.data) screen.write(decoder.decode(bytesOf(event.data), { stream: true }));
    if (event.exit) {
      process = undefined;
      screen.write(`\r\n[exited with ${event.exit.exit_code}]`);
    }
    paint();
  }
}
