// Each of the latest creates as a dot, on a logarithmic scale.

import { h, note, svg } from "./dom.js";
import { duration, time } from "./format.js";

const [width, height, left, right, top, bottom] = [1100, 210, 60, 1090, 10, 185];

function legend(starts) {
  const kinds = Map.groupBy(starts, (start) => start.started_from);
  const entries = [...kinds].map(([kind, some]) => {
    const sorted = some.map((start) => start.seconds).sort((a, b) => a - b);
    const at = (share) => duration(sorted[Math.ceil(share * sorted.length) - 1]);
    return h("li", { "data-from": kind }, `${some.length} from ${kind}: median ${at(0.5)}, p90 ${at(0.9)}`);
  });
  return h("ul", { class: "legend" }, entries);
}

export function latencyChart(starts) {
  if (starts.length === 0) return note("No sandbox has been created since the node started. Try: kiln create base");
  const power = (start) => Math.log10(Math.max(start.seconds, 1e-4));
  const low = Math.floor(Math.min(...starts.map(power)));
  const high = Math.floor(Math.max(...starts.map(power))) + 1;
  const y = (exponent) => bottom - ((exponent - low) / (high - low)) * (bottom - top);
  const x = (index) => left + ((index + 0.5) / starts.length) * (right - left);

  const grid = Array.from({ length: high - low + 1 }, (_, step) => [
    svg("line", { x1: left, x2: right, y1: y(low + step), y2: y(low + step) }),
    svg("text", { x: left - 8, y: y(low + step) + 4, "text-anchor": "end" }, duration(10 ** (low + step))),
  ]);
  const dots = starts.map((start, index) =>
    svg(
      "circle",
      { cx: x(index), cy: y(power(start)), r: starts.length > 200 ? 2 : 4, "data-from": start.started_from },
      svg("title", {}, `${start.template}: ${duration(start.seconds)} at ${time(start.time)}`),
    ),
  );
  const ends = [
    svg("text", { x: left, y: height - 5 }, time(starts[0].time)),
    svg("text", { x: right, y: height - 5, "text-anchor": "end" }, time(starts.at(-1).time)),
  ];
  const label = "How long each create took, in their order";
  return [svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, grid, dots, ends), legend(starts)];
}
