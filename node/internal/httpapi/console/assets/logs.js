// What a sandbox has printed and dialled. Each tab asks once, since a call to a guest keeps
// it from being idle.

import { bytesOf, call, lines, route, send } from "./api.js";
import { badge, h, log, note, show, table } from "./dom.js";
import { time } from "./format.js";
import { action, turns } from "./work.js";

export async function consoleTab(signal, id, content) {
  const text = await (await send(route`sandboxes/${id}/console`, { signal })).text();
  const view = log();
  view.add(text);
  show(content, text.trim() ? view.element : note("Nothing has been printed on the console."));
}

export async function commandsTab(signal, id, content) {
  const [output, nextTurn] = [h("div"), turns(signal)];
  const follow = async (process) => {
    const [view, decoder] = [log(), new TextDecoder()];
    show(output, view.element);
    for await (const event of lines(route`sandboxes/${id}/processes/${process}/output?follow=true`, { signal: nextTurn() })) {
      if (event.data) view.add(decoder.decode(bytesOf(event.data), { stream: true }));
      if (event.type === "gap") view.add(`\n(${event.length} bytes are no longer kept)\n`);
    }
  };
  const { processes } = await call(route`sandboxes/${id}/processes`, { signal });
  const rows = processes.toReversed().map((p) => [
    time(p.started_at),
    h("code", {}, (p.command ?? []).join(" ").slice(0, 300)),
    p.exit ? `exited with ${p.exit.exit_code}` : badge("running"),
    action("Output", () => follow(p.id)),
  ]);
  show(content, output, table(["Started", "Command", "State", ""], rows, "No command has run."));
}

export async function egressTab(signal, id, content) {
  const latest = [];
  for await (const decision of lines(route`egress/log?sandbox=${id}`, { signal })) {
    if (latest.push(decision) > 200) latest.shift();
  }
  const rows = latest.toReversed().map((d) => [
    time(d.time),
    badge(d.allowed ? "allowed" : "denied"),
    d.protocol,
    d.name,
    d.port && `${d.address ?? ""}:${d.port}`,
    d.reason,
  ]);
  show(content, table(["Time", "Decision", "Protocol", "Name", "Address", "Reason"], rows, "It has tried to reach nothing."));
}
