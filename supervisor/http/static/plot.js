// A line chart of one resource over time, with a line for each of the processes that use the most.

import { html, nothing, svg } from "./dom.js";
import { duration } from "./units.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [132, 54, 4, 8, 20];
const COLOURS = 6;
const LONGEST = 3600; // seconds
const GAP = 120; // seconds with no sample, across which no line is drawn

/** `scale` says how the axis is divided: its least height, its base, and how a value is written. */
export function plot(rows, field, scale, width) {
  const sampled = rows.filter((row) => row.samples?.at.length > 1);
  if (!sampled.length) return [nothing("Collecting samples…")];
  const end = Math.max(...sampled.map((row) => row.samples.at.at(-1)));
  const start = Math.max(Math.min(...sampled.map((row) => row.samples.at[0])), end - LONGEST);
  const lines = sampled
    .map(({ path, samples }, place) => {
      const points = samples.at.map((at, i) => [at, samples[field][i]]).filter(([at]) => at >= start);
      return { path, place, points, peak: Math.max(0, ...points.map(([, value]) => value)) };
    })
    .sort((a, b) => b.peak - a.peak)
    .slice(0, COLOURS)
    .sort((a, b) => a.place - b.place);
  const top = roundUp(Math.max(scale.least, ...lines.map((line) => line.peak)), scale.base);
  const x = (at) => LEFT + ((at - start) / (end - start || 1)) * (width - LEFT - RIGHT);
  const y = (value) => TOP + (1 - value / top) * (HEIGHT - TOP - BOTTOM);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const step = ([at, value], i, points) =>
    `${i && at - points[i - 1][0] < GAP ? "L" : "M"}${x(at).toFixed(1)} ${y(value).toFixed(1)}`;
  return [
    svg(
      "svg",
      { class: "plot", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": field },
      [0, top / 2, top].flatMap((value) => [
        svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
        label(scale.write(value), LEFT - 8, y(value) + 4, "end"),
      ]),
      label(`${duration(end - start)} ago`, LEFT, HEIGHT - 4, "start"),
      label("now", width - RIGHT, HEIGHT - 4, "end"),
      lines.map((line, i) => svg("path", { class: `line-${i}`, d: line.points.map(step).join("") })),
    ),
    html("ul", { class: "legend" }, lines.map((line, i) => html("li", { class: `line-${i}` }, short(line.path)))),
  ];
}

const short = (path) => path.slice(1).replace("/processes/", "/");

function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  return Math.ceil(value / unit) * unit;
}
