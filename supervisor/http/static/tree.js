// The supervision tree, from the rows of `status`.

import { pageLink, runLink, serviceLink, sessionLink } from "./address.js";
import { html, ThisNode, useContext } from "./html.js";
import { State } from "./parts.js";
import { Table } from "./table.js";
import { bytes, count, countUpTo, duration, maybe, moment, percent } from "./units.js";
import { Line } from "./values.js";

const SESSIONS_SHOWN = 8; // sessions shown for each worker
const DOWN = ["backoff", "failed"];
const AT_REST = ["parked", "idle"];

const busiestFirst = (a, b) => b.mailbox_len - a.mailbox_len || AT_REST.indexOf(a.state) - AT_REST.indexOf(b.state);

/** The rows that are drawn, in order, each with its `depth`. */
function flattened(rows) {
  const children = Map.groupBy(rows, (row) => row.parent);
  const branch = (row, depth) => {
    const { sessions = [], others = [] } = Object.groupBy(children.get(row.path) ?? [], ({ kind }) =>
      kind === "session" ? "sessions" : "others",
    );
    // The busiest sessions are shown in name order, so that rows don't change places under the pointer.
    const busiest = new Set(sessions.toSorted(busiestFirst).slice(0, SESSIONS_SHOWN));
    const more = sessions.length > SESSIONS_SHOWN ? [{ kind: "more", path: `${row.path}/sessions` }] : [];
    const below = [...others, ...sessions.filter((session) => busiest.has(session)), ...more];
    return [{ ...row, depth }, ...below.flatMap((child) => branch(child, depth + 1))];
  };
  return branch(rows[0], 0);
}

function linkOf({ kind, path, last_run }) {
  const [, service, , session] = path.split("/");
  if (kind === "session") return sessionLink(service, session);
  if (kind === "more") return pageLink("sessions", { worker: service });
  if (kind === "schedule") return last_run && runLink(last_run);
  return service && serviceLink(service);
}

function nameOf({ kind, path, parent, name }) {
  if (kind === "more") return "All sessions…";
  return kind === "process" ? path.slice(parent.length + 1) : name || path.split("/").at(-1) || "/";
}

function Name({ row }) {
  const link = row.kind !== "process" && linkOf(row);
  return html`
    <div class="branch" style=${{ "--depth": row.depth }}>
      ${link ? html`<a class="name" href=${link}>${nameOf(row)}</a>` : html`<span class="name">${nameOf(row)}</span>`}
      ${!["process", "more"].includes(row.kind) && html` <small>${row.kind}</small>`}
    </div>`;
}

/** A row's state, with any remarks that explain it. */
export function Condition({ row }) {
  const { counted_to } = useContext(ThisNode);
  const remarks = [
    row.next_at && `last ${maybe(row.last_at, moment) ?? "never"}, next ${moment(row.next_at)}`,
    row.state === "parked" && `for ${row.waiting_for}`,
    row.parked > 0 && `${countUpTo([row.parked], counted_to)} parked`,
    row.note,
  ];
  const lastLine = DOWN.includes(row.state) && row.exits?.at(-1)?.output.trim().split(/[\r\n]/).at(-1);
  return html`
    <${State} of=${row.state} /> <small>${remarks.filter(Boolean).join("; ")}</small>
    ${lastLine && html`<div class="last-line"><code><${Line} text=${lastLine} /></code></div>`}`;
}

export function Mailbox({ of: { mailbox_len, mailbox_cap } }) {
  const share = Math.min(mailbox_len / mailbox_cap, 1);
  const tone = share === 1 ? "bad" : share >= 0.5 ? "warn" : "busy";
  return html`${mailbox_len}/${mailbox_cap}<span class="fill ${tone}" style=${{ "--share": share }} />`;
}

const tally = (n, tone) => n > 0 && html`<span class=${tone}>${count(n)}</span>`;

const COLUMNS = [
  ["Name", "main", (row) => html`<${Name} row=${row} />`],
  ["State", "words", (row) => row.state && html`<${Condition} row=${row} />`],
  ["PID", "number faint", (row) => row.pid],
  ["CPU", "number", (row) => maybe(row.cpu_percent, percent)],
  ["Memory", "number", (row) => maybe(row.rss_bytes, bytes)],
  ["Up", "number", (row) => maybe(row.uptime_s, duration)],
  ["Restarts", "number", (row) => tally(row.restarts, "warn")],
  ["Handled", "number", (row) => tally(row.handled)],
  ["Mailbox", "number", (row) => row.mailbox_len > 0 && html`<${Mailbox} of=${row} />`],
];

export const Tree = ({ rows }) =>
  html`<${Table} columns=${COLUMNS} rows=${flattened(rows)} keyOf=${(row) => row.path} linkOf=${linkOf} classOf=${(row) => row.kind} />`;
