// The list of sandboxes, with forks below their parents.

import { call, route, send } from "./api.js";
import { badge, h, note, panel, show, table } from "./dom.js";
import { pairs, shape, time } from "./format.js";
import { action, watch } from "./work.js";

export const link = ({ id }) => h("a", { href: `#sandboxes/${id}`, class: "id" }, id);

// childrenOf maps an id to its forks, and undefined to those whose parent is not listed.
export function childrenOf(sandboxes) {
  const listed = new Set(sandboxes.map(({ id }) => id));
  return Map.groupBy(sandboxes, ({ parent }) => (listed.has(parent) ? parent : undefined));
}

// actions calls done with the name of what has been done.
export function actions({ id, state }, done) {
  const post = (label, verb, json = {}) =>
    action(label, async () => {
      await send(route`sandboxes/${id}/${verb}`, { json });
      done(verb);
    });
  const remove = async () => {
    if (!confirm(`Delete ${id}, with its checkpoints?`)) return;
    await send(route`sandboxes/${id}`, { method: "DELETE" });
    done("delete");
  };
  return h(
    "div",
    { class: "actions" },
    state === "running" && post("Pause", "pause"),
    state === "paused" && post("Resume", "resume"),
    state === "failed" && post("Boot", "resume", { boot: true }),
    (state === "running" || state === "paused") && [post("Fork", "fork"), post("Checkpoint", "checkpoints")],
    action("Delete", remove, { class: "danger" }),
  );
}

function rows(sandboxes, refresh) {
  const children = childrenOf(sandboxes);
  const below = (parent, depth) =>
    (children.get(parent) ?? []).flatMap((s) => {
      const branch = depth > 0 && h("span", { class: "branch" }, `${"  ".repeat(Math.min(depth, 8) - 1)}└ `);
      const cells = [[branch, link(s)], badge(s.state), s.template, shape(s), time(s.created_at), pairs(s.labels)];
      return [[...cells, actions(s, refresh)], ...below(s.id, depth + 1)];
    });
  return below(undefined, 0);
}

export function sandboxesPage(signal) {
  let page = "";
  const list = h("div");
  const turnTo = (next) => {
    page = next;
    return refresh();
  };
  const states = ["running", "paused", "failed", "unavailable"].map((name) => h("option", {}, name));
  const state = h("select", { "aria-label": "State", oninput: () => turnTo("") }, h("option", { value: "" }, "any state"), states);
  const search = h("input", { type: "search", placeholder: "Start of an id, or label=value", onchange: () => turnTo("") });
  const load = async () => {
    const text = search.value.trim();
    const query = { limit: 200, page, state: state.value, [text.includes("=") ? "label" : "id_prefix"]: text };
    const set = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
    const { sandboxes, next_page, unanswered } = await call(`sandboxes?${set}`, { signal });
    return { sandboxes, next_page, unanswered };
  };
  const refresh = watch(signal, load, ({ sandboxes, next_page, unanswered }) =>
    show(
      list,
      unanswered && note(`These nodes did not answer: ${unanswered.join(", ")}`),
      table(["Sandbox", "State", "Template", "Size", "Created", "Labels", ""], rows(sandboxes, refresh), "There are none."),
      page && action("First page", () => turnTo("")),
      next_page && action("Next page", () => turnTo(next_page)),
    ),
  );
  return panel("Sandboxes", h("div", { class: "filters" }, search, state), list);
}
