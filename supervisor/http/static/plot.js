// Line charts of CPU and memory over time, with a line for each of the processes that use the most.

import { html, useLayoutEffect, useRef, useState } from "./html.js";
import { Card, Nothing } from "./parts.js";
import { bytes, duration, percent } from "./units.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [120, 54, 4, 8, 20];
const COLOURS = 6;
const LONGEST = 3600; // seconds of history that are shown
const GAP = 120; // seconds with no sample, across which no line is drawn

// The two charts. `least` is the lowest top of the y axis, which is rounded up using powers of `base`.
// `write` formats a value.
const CPU = { id: "cpu", title: "CPU", field: "cpu_percent", least: 10, base: 10, write: percent };
const MEMORY = { id: "memory", title: "Memory", field: "rss_bytes", least: 2 ** 20, base: 2, write: bytes };

export const Plots = ({ rows }) => [CPU, MEMORY].map((scale) => html`<${Plot} rows=${rows} scale=${scale} />`);

function Plot({ rows, scale }) {
  const box = useRef();
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([{ contentRect }]) => setWidth(contentRect.width));
    observer.observe(box.current);
    return () => observer.disconnect();
  }, []);
  return html`<${Card} id=${scale.id} title=${scale.title}><div ref=${box}>${width > 0 && chart(rows, scale, width)}</div><//>`;
}

function chart(rows, scale, width) {
  const sampled = rows.filter((row) => row.samples?.at.length > 1);
  if (!sampled.length) return html`<${Nothing}>No samples yet.<//>`;
  const end = Math.max(...sampled.map((row) => row.samples.at.at(-1)));
  const start = Math.max(Math.min(...sampled.map((row) => row.samples.at[0])), end - LONGEST);
  const lines = sampled
    .map(({ path, samples }, place) => {
      const points = samples.at.map((at, i) => [at, samples[scale.field][i]]).filter(([at]) => at >= start);
      return { path, place, points, peak: Math.max(0, ...points.map(([, value]) => value)) };
    })
    .sort((a, b) => b.peak - a.peak)
    .slice(0, COLOURS)
    .sort((a, b) => a.place - b.place);
  const top = roundUp(Math.max(scale.least, ...lines.map((line) => line.peak)), scale.base);
  const x = (at) => LEFT + ((at - start) / (end - start || 1)) * (width - LEFT - RIGHT);
  const y = (value) => TOP + (1 - value / top) * (HEIGHT - TOP - BOTTOM);
  const label = (text, x, y, anchor) => html`<text x=${x} y=${y} text-anchor=${anchor}>${text}</text>`;
  const step = ([at, value], i, points) =>
    `${i && at - points[i - 1][0] < GAP ? "L" : "M"}${x(at).toFixed(1)} ${y(value).toFixed(1)}`;
  return html`
    <svg class="plot" viewBox="0 0 ${width} ${HEIGHT}" role="img" aria-label="${scale.title} over time">
      ${[0, top / 2, top].map((value) => html`
        <line x1=${LEFT} x2=${width - RIGHT} y1=${y(value)} y2=${y(value)} />
        ${label(scale.write(value), LEFT - 8, y(value) + 4, "end")}`)}
      ${label(`${duration(end - start)} earlier`, LEFT, HEIGHT - 4, "start")}
      ${label("latest", width - RIGHT, HEIGHT - 4, "end")}
      ${lines.map((line, i) => html`<path class="line-${i}" d=${line.points.map(step).join("")} />`)}
    </svg>
    <ul class="legend">${lines.map((line, i) => html`<li class="line-${i}">${short(line.path)}</li>`)}</ul>`;
}

const short = (path) => path.slice(1).replace("/processes/", "/");

function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  return Math.ceil(value / unit) * unit;
}
