// The whole node at a glance.

import { pageLink } from "../address.js";
import { usePoll } from "../api.js";
import { Exits, exitsOf, newestFirst } from "../exits.js";
import { html, ThisNode, useContext, useEffect } from "../html.js";
import { Card, Polled, Scroll } from "../parts.js";
import { Plots } from "../plot.js";
import { Letters } from "../tables.js";
import { Tree } from "../tree.js";
import { bytes, count, sum } from "../units.js";

const LETTERS_SHOWN = 6;

function Totals({ rows, counts }) {
  const { counted_to } = useContext(ThisNode);
  const [root] = rows;
  const processes = rows.filter((row) => row !== root && "rss_bytes" in row);
  const running = processes.filter((row) => row.state === "running").length;
  const failed = counts?.map((worker) => worker.failed);
  const refused = counts && sum(counts.map((worker) => worker.refused));
  const dead = counts ? count(sum(failed) + refused) + (failed.includes(counted_to) ? "+" : "") : "?";
  const total = (name, value, tone) => html`<div><dt>${name}</dt><dd class=${tone || ""}>${value}</dd></div>`;
  return html`
    <dl id="totals">
      ${total("Processes running", `${running} of ${processes.length}`, rows.some((row) => row.state === "failed") && "bad")}
      ${total("Messages handled", count(root.handled))}
      ${total("Messages waiting", count(sum(rows.map((row) => row.mailbox_len))))}
      ${total("Restarts", count(root.restarts), root.restarts && "warn")}
      ${total("Dead letters", dead, counts && dead !== "0" && "bad")}
      ${total("Memory", bytes(sum(rows.map((row) => row.rss_bytes))))}
    </dl>`;
}

export function Overview() {
  const { name } = useContext(ThisNode);
  // These are separate polls, so that the tree stays live while the store is down.
  const tree = usePoll("debug/tree");
  const failures = usePoll(`debug/failures?limit=${LETTERS_SHOWN}`);
  useEffect(() => {
    document.title = `${name} · supervisord-lite`;
  }, [name]);
  const letters = ({ failed, refused }) => html`
    <${Letters} letters=${newestFirst([...failed, ...refused]).slice(0, LETTERS_SHOWN)} empty="No message has failed or been refused." />`;
  return html`
    <${Polled} poll=${tree}>${(rows) => html`
      <${Totals} rows=${rows} counts=${!failures.error && failures.data?.counts || null} />
      <div class="columns">
        <div class="stack">
          <${Card} id="tree" title="Supervision tree"><${Tree} rows=${rows} /><//>
          <${Card} id="dead-letters" title="Dead letters" tools=${html`<a href=${pageLink("dead-letters")}>See all</a>`}>
            <${Polled} poll=${failures}>${letters}<//>
          <//>
        </div>
        <div class="stack">
          <${Plots} rows=${rows} />
          <${Card} id="exits" title="Exits and restarts">
            <${Scroll} label="Exits"><${Exits} exits=${exitsOf(rows)} empty="No process has exited." /><//>
          <//>
        </div>
      </div>`}
    <//>`;
}
