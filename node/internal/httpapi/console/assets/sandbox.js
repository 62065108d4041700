// One sandbox: its record, its family, and a choice of what to see of it.

import { call, route } from "./api.js";
import { badge, h, note, panel, show } from "./dom.js";
import { pairs, shape, size, time } from "./format.js";
import { commandsTab, consoleTab, egressTab } from "./logs.js";
import { actions, childrenOf, link } from "./sandboxes.js";
import { terminalTab } from "./terminal.js";
import { turns, watch } from "./work.js";

const tabs = { Console: consoleTab, Commands: commandsTab, Egress: egressTab, Terminal: terminalTab };

function facts(s) {
  const entries = Object.entries({
    Template: s.template,
    Size: `${shape(s)}, ${size(s.disk_bytes)} of disk`,
    Node: `${s.node}, on ${s.platform.vmm}`,
    Created: time(s.created_at),
    "Started from": s.started_from,
    Expires: time(s.expires_at),
    Durability: s.durability,
    Egress: [s.egress?.mode, ...(s.egress?.allow ?? [])].join(" "),
    Labels: pairs(s.labels),
    Fetching: s.fetching && (s.fetching.problem || "its files are still arriving"),
    Pressure: s.pressure && `${s.pressure.action} for lack of ${s.pressure.cause.replace("_", " ")}`,
    Failure: s.failure?.reason,
  });
  return h("dl", {}, entries.map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]));
}

// loadFamily finds relatives among the first sandboxes of the template, and asks for the
// checkpoints of the sandbox and of the first few others.
async function loadFamily(sandbox, signal) {
  const listed = (await call(route`sandboxes?limit=1000&template=${sandbox.template}`, { signal })).sandboxes;
  const byID = new Map([...listed, sandbox].map((s) => [s.id, s]));
  let root = sandbox;
  while (byID.has(root.parent)) root = byID.get(root.parent);
  const children = childrenOf([...byID.values()]);
  let asks = 10;
  const load = async (s) => {
    const asked = (s.id === sandbox.id || asks-- > 0) && call(route`sandboxes/${s.id}/checkpoints`, { signal }).catch(() => ({}));
    const forks = await Promise.all((children.get(s.id) ?? []).map(load));
    return { id: s.id, state: s.state, created_at: s.created_at, below: [...forks, ...((await asked).checkpoints ?? [])] };
  };
  return load(root);
}

function tree(item, current) {
  if (!item.below) {
    const name = item.name ?? (item.rolling ? "(rolling)" : item.id.slice(0, 8));
    return h("li", { class: "checkpoint" }, `checkpoint ${name}`, h("small", {}, `${time(item.created_at)}, ${item.durability}`));
  }
  const below = item.below.toSorted((a, b) => Date.parse(a.created_at) - Date.parse(b.created_at));
  const name = item.id === current ? h("b", { class: "id" }, item.id) : link(item);
  return h("li", {}, name, badge(item.state), below.length > 0 && h("ul", {}, below.map((next) => tree(next, current))));
}

function tabbed(signal, id) {
  const [body, nextTurn] = [h("div", { role: "tabpanel" }), turns(signal)];
  const open = async (name) => {
    for (const button of buttons) button.ariaSelected = String(button.textContent === name);
    const turn = nextTurn();
    const content = h("div");
    show(body, content);
    try {
      await tabs[name](turn, id, content);
    } catch (error) {
      if (!turn.aborted) content.append(note(error.message));
    }
  };
  const buttons = Object.keys(tabs).map((name) => h("button", { type: "button", role: "tab", onclick: () => open(name) }, name));
  open("Console");
  return h("section", {}, h("div", { role: "tablist" }, buttons), body);
}

export function sandboxPage(signal, id) {
  const [head, record, family] = [h("div", { class: "title" }), h("div"), h("ul", { class: "tree" })];
  const load = async () => {
    const sandbox = await call(route`sandboxes/${id}`, { signal });
    return { sandbox, root: await loadFamily(sandbox, signal) };
  };
  const done = (verb) => (verb === "delete" ? location.assign("#sandboxes") : refresh());
  const refresh = watch(signal, load, ({ sandbox, root }) => {
    show(head, h("h1", { class: "id" }, sandbox.id), badge(sandbox.state), actions(sandbox, done));
    show(record, facts(sandbox));
    show(family, tree(root, id));
  });
  const columns = h("div", { class: "columns" }, panel("Sandbox", record), panel("Forks and checkpoints", family));
  return [head, columns, tabbed(signal, id)];
}
