// Templates, and the logs of their builds as they run.

import { call, lines, route } from "./api.js";
import { badge, h, log, panel, show, table } from "./dom.js";
import { duration, shape, time } from "./format.js";
import { watch } from "./work.js";

async function follow(signal, id, view) {
  try {
    for await (const event of lines(route`build-logs/${id}?follow=true`, { signal })) {
      view.add(event.template ? `Built ${event.template.build_id}\n` : `${event.log ?? ""}\n`);
    }
  } catch (error) {
    view.add(`${error.message}\n`);
  }
}

const templateRow = (t) => [
  [h("b", {}, t.name), t.published && badge("published")],
  t.tags?.join(", "),
  t.image ?? (t.from_checkpoint && "a checkpoint"),
  shape(t),
  time(t.created_at),
  h("code", {}, t.build_id),
];

const buildRow = (b) => [
  b.template,
  badge(b.state),
  time(b.started_at),
  b.ended_at && duration((Date.parse(b.ended_at) - Date.parse(b.started_at)) / 1000),
  h("code", {}, b.node),
  h("a", { href: `#templates/${b.id}` }, "Log"),
];

export function templatesPage(signal, logID) {
  const [templates, builds, view] = [h("div"), h("div"), log()];
  const get = (path, field) => async () => (await call(path, { signal }))[field] ?? [];
  watch(signal, get("templates", "templates"), (all) => {
    const headings = ["Name", "Tags", "From", "Size", "Built", "Build"];
    show(templates, table(headings, all.map(templateRow), "There are none. Try: kiln template base"));
  });
  watch(signal, get("activity", "builds"), (all) => {
    const headings = ["Template", "State", "Started", "Took", "Node", ""];
    show(builds, table(headings, all.toReversed().map(buildRow), "None has run since the node started."));
  });
  if (logID) follow(signal, logID, view);
  return [logID && panel("Build log", view.element), panel("Templates", templates), panel("Latest builds", builds)];
}
