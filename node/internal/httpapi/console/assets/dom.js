// Elements are made only here, and a string given as a child is always text.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : value);
  }
  show(element, children);
  return element;
}

// show replaces an element's children. What is false or absent is left out.
export function show(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const note = (text) => h("p", { class: "note" }, text);

export const badge = (state) => h("span", { class: "badge", "data-state": state }, state);

export const panel = (title, ...children) => h("section", {}, h("h2", {}, title), children);

export function table(headings, rows, empty) {
  if (rows.length === 0) return note(empty);
  const row = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  const body = h("tbody", {}, rows.map((cells) => row("td", cells)));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, row("th", headings)), body));
}

// A log shows the end of a text, and follows it unless the reader has scrolled up.
export function log() {
  const element = h("pre", { class: "log", tabindex: 0 });
  let text = "";
  let due = false;
  const draw = () => {
    const following = element.scrollTop + element.clientHeight >= element.scrollHeight - 8;
    element.textContent = text;
    if (following) element.scrollTop = element.scrollHeight;
    due = false;
  };
  const add = (more) => {
    text = (text + more).slice(-256_000);
    if (!due) requestAnimationFrame(draw);
    due = true;
  };
  return { element, add };
}
