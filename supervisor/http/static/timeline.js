// A run's steps and waits, each drawn as a bar on a shared time axis.

import { html } from "./html.js";
import { State, toneOf } from "./parts.js";
import { Table } from "./table.js";
import { moment, took } from "./units.js";
import { JsonLine, Line } from "./values.js";

const OPEN = ["running", "waiting"];

function outcomeOf({ status, result, error, times }) {
  if (status === "done") return result !== "null" && html`<${JsonLine} json=${result} />`;
  if (error) return html`<span class="bad"><${Line} text=${error.message} /></span>`;
  return status === "waiting" && times.due && html`<span class="faint">until ${moment(times.due)}</span>`;
}

export function Timeline({ run }) {
  const latest = run.now ?? run.times.node.finished ?? run.times.store.settled;
  const steps = run.steps.map((step) => {
    const ended = step.times.finished ?? (OPEN.includes(step.status) ? latest : null);
    return { ...step, from: Date.parse(step.times.started), to: Date.parse(ended) };
  });
  const times = steps.flatMap(({ from, to }) => [from, to]).filter(Number.isFinite);
  const [start, end] = [Math.min(...times), Math.max(...times)];
  const share = (milliseconds) => `${((milliseconds || 0) / (end - start || 1)) * 100}%`;
  const bar = ({ kind, status, from, to }) => html`
    <div class="track">
      <span class="${toneOf(status)} ${kind === "step" ? "" : "wait"}" style=${{ left: share(from - start), width: share(to - from) }} />
    </div>`;
  const columns = [
    ["Name", "main", ({ name, kind, parent }) => html`
      <div class="branch" style=${{ "--depth": parent ? 1 : 0 }}><span class="name">${name}</span> <small>${kind}</small></div>`],
    ["Status", "short", ({ status }) => html`<${State} of=${status} />`],
    ["Started", "number faint", ({ from }) => from > 0 && moment(from)],
    ["Took", "number", ({ from, to }) => Number.isFinite(to - from) && took((to - from) / 1000)],
    [times.length ? `Over ${took((end - start) / 1000)}` : "", "chart", bar],
    ["Outcome", "long", outcomeOf],
  ];
  return html`<${Table} columns=${columns} rows=${steps} keyOf=${(step) => step.name} />`;
}
