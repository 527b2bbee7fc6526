// One worker, program or group: its processes, their output, and how they have ended.

import { Restart } from "../actions.js";
import { pageLink } from "../address.js";
import { usePoll } from "../api.js";
import { Exits, exitsOf } from "../exits.js";
import { html, useState } from "../html.js";
import { Card, Heading, Nothing, Pager, Polled, Scroll } from "../parts.js";
import { Plots } from "../plot.js";
import { Tree } from "../tree.js";

const SIZES = [2 ** 16, 2 ** 18, 2 ** 20]; // bytes of output to fetch; "Show more" moves to the next size

function Output({ name }) {
  const [step, setStep] = useState(0);
  const poll = usePoll(`debug/services/${encodeURIComponent(name)}/output?bytes=${SIZES[step]}`);
  const isCut = poll.data && !poll.data.is_whole;
  const canGrow = step + 1 < SIZES.length;
  const tools = html`<${Pager} buttons=${{ "Show more": isCut && canGrow && (() => setStep(step + 1)) }} />`;
  return html`
    <${Card} id="output" title="Output" tools=${tools}>
      ${isCut && !canGrow && html`<p class="remark">For earlier lines, run <code>supervisord-lite logs ${name} -n LINES</code>.</p>`}
      <${Polled} poll=${poll}>${({ text }) =>
        text ? html`<${Scroll} label="Output" follows><pre>${text}</pre><//>` : html`<${Nothing}>There is no output yet.<//>`}
      <//>
    <//>`;
}

export function ServicePage({ name }) {
  const poll = usePoll(`debug/services/${encodeURIComponent(name)}`);
  const [top] = poll.data ?? [];
  const show = (rows) => html`
    <${Card} id="tree"><${Tree} rows=${rows.filter(({ kind }) => kind !== "session")} /><//>
    <div class="columns">
      <div class="stack">
        ${["worker", "program"].includes(top.kind) && html`<${Output} name=${name} />`}
        <${Card} id="exits" title="Exits and restarts">
          <${Scroll} label="Exits"><${Exits} exits=${exitsOf(rows)} empty="No process has exited." /><//>
        <//>
      </div>
      <div class="stack"><${Plots} rows=${rows} /></div>
    </div>`;
  return html`
    <${Heading} kind=${top && top.kind[0].toUpperCase() + top.kind.slice(1)} name=${name} state=${top?.state}>
      ${top?.kind === "worker" && html`
        <a class="button" href=${pageLink("runs", { worker: name })}>Runs</a>
        <a class="button" href=${pageLink("sessions", { worker: name })}>Sessions</a>`}
      ${top && top.kind !== "schedule" && html`<${Restart} name=${name} />`}
    <//>
    <${Polled} poll=${poll}>${(rows) => top && show(rows)}<//>`;
}
