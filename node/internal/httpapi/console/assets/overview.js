// The fleet's capacity, and how long starts take.

import { call, session } from "./api.js";
import { latencyChart } from "./chart.js";
import { badge, h, note, panel, show, table } from "./dom.js";
import { pairs, size } from "./format.js";
import { watch } from "./work.js";

const resources = [
  ["cpu", "CPUs", String],
  ["memory", "Memory", size],
  ["disk", "Disk", size],
];

const tile = (title, value, ...more) => h("div", { class: "tile" }, h("h3", {}, title), h("b", {}, value), more);

// meter shows what is promised, of all that could be.
const meter = ({ reserved, admissible }) =>
  h("meter", { value: reserved, max: Math.max(reserved + admissible, 1), "aria-label": "Reserved" });

function capacity(nodes) {
  const alive = nodes.filter((node) => node.state !== "down");
  const sum = (some, pick) => some.reduce((total, node) => total + pick(node), 0);
  const ready = alive.filter((node) => node.state === "ready");
  const tiles = resources.map(([key, title, unit]) => {
    const [total, reserved, used] = ["total", "reserved", "used"].map((name) => sum(alive, (n) => n.capacity[key][name]));
    const admissible = sum(ready, (n) => n.capacity[key].admissible);
    return tile(
      `${title} reserved`,
      unit(reserved),
      meter({ reserved, admissible }),
      note(`Room for ${unit(admissible)} more`),
      note(key === "cpu" ? `A load of ${used} on ${total}` : `${unit(used)} of ${unit(total)} in use`),
    );
  });
  const running = tile("Running", sum(alive, (n) => n.sandboxes), note(`${ready.length} of ${nodes.length} nodes are ready`));
  const rows = nodes.map((n) => [
    h("code", {}, n.id),
    badge(n.state),
    n.sandboxes,
    ...resources.map(([key, , unit]) => [meter(n.capacity[key]), unit(n.capacity[key].reserved)]),
    `${n.platform.vmm} ${n.platform.version}`,
    pairs(n.labels),
  ]);
  const headings = ["Node", "State", "Running", ...resources.map(([, title]) => title), "VMM", "Labels"];
  return [h("div", { class: "tiles" }, running, tiles), panel("Nodes", table(headings, rows))];
}

function ownShare({ sandboxes }) {
  const tiles = ["running", "paused", "failed"].map((state) => tile(`${state} on this node`, sandboxes[state] ?? 0));
  return [h("div", { class: "tiles" }, tiles), note("The fleet's capacity is shown to an operator's key.")];
}

export function overviewPage(signal) {
  const [room, starts] = [h("div"), h("div")];
  if (session.operator) {
    const load = async () => (await call("cluster", { signal })).nodes;
    watch(signal, load, (nodes) => show(room, capacity(nodes)));
  } else {
    watch(signal, () => call("node", { signal }), (node) => show(room, ownShare(node)));
  }
  const loadStarts = async () => (await call("activity", { signal })).starts;
  watch(signal, loadStarts, (all) => show(starts, latencyChart(all)));
  return [room, panel("Start latency", starts)];
}
