// How processes and attempts have ended.

import { serviceLink } from "./address.js";
import { html } from "./html.js";
import { Nothing, RunLink, Tag, Time } from "./parts.js";
import { useSteadyRows } from "./table.js";
import { Line, Text } from "./values.js";

const LISTED = 50;
const ROUTINE = ["stopped", "recycled"];

const keyOf = (exit) => `${exit.path} ${exit.at}`;

export const newestFirst = (items) => items.toSorted((a, b) => Date.parse(b.at) - Date.parse(a.at));

export const exitsOf = (rows) =>
  newestFirst(rows.flatMap(({ path, exits = [] }) => exits.map((exit) => ({ ...exit, path })))).slice(0, LISTED);

const folded = (title, text) => text && html`<details><summary>${title}</summary><pre><${Text} text=${text} /></pre></details>`;

/** A list of exits. An exit with a `path` links to its service, and to its run if it has one. */
export function Exits({ exits, empty }) {
  const [steady, parent] = useSteadyRows(exits, keyOf);
  const entry = (exit) => html`
    <article key=${keyOf(exit)} data-key=${keyOf(exit)}>
      <div>
        <${Tag} tone=${ROUTINE.includes(exit.cause) || (exit.cause === "exit" && exit.code === 0) ? "faint" : "warn"}>${exit.cause}<//>
        ${exit.path && html`<a href=${serviceLink(exit.path.split("/")[1])}>${exit.path.slice(1)}</a>`}
        ${exit.path && exit.run && html`<${RunLink} run=${exit.run} />`}
        <${Time} at=${exit.at} />
      </div>
      <p><${Line} text=${exit.message} /></p>
      ${folded("Traceback", exit.traceback)}
      ${folded("Last output", exit.output)}
    </article>`;
  return html`<div ref=${parent}>${steady.length ? steady.map(entry) : empty && html`<${Nothing}>${empty}<//>`}</div>`;
}
