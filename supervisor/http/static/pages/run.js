// One run: what it was asked, what it did, and why it failed.

import { RunActions } from "../actions.js";
import { usePoll, withQuery } from "../api.js";
import { Answer, Events } from "../events.js";
import { Exits } from "../exits.js";
import { html, useState } from "../html.js";
import { Card, Facts, Heading, Notice, Pager, Polled, RunLink, Scroll, SessionLink, Time, toneOf } from "../parts.js";
import { lengthOf, waitOf } from "../tables.js";
import { Timeline } from "../timeline.js";
import { maybe, took } from "../units.js";
import { Text, Value } from "../values.js";

function factsOf(run) {
  const { store, queue_s } = run.times;
  const link = (other) => other && html`<${RunLink} run=${other} />`;
  return {
    Session: html`<${SessionLink} of=${run} />`,
    Waiting: waitOf(run),
    Accepted: html`<${Time} at=${store.submitted} />`,
    Ended: store.settled && html`<${Time} at=${store.settled} />`,
    Queued: maybe(queue_s, took),
    Took: lengthOf(run),
    Attempts: `${run.attempts}`,
    Crashes: run.crashes || null,
    Priority: run.priority || null,
    "Retry of": link(run.retry_of),
    "Retried as": link(run.retried_as),
    Trace: run.traceparent && html`<code>${run.traceparent.split("-")[1]}</code>`,
  };
}

/**
 * A run's crashes. The last is stored with the run; the others come from this node's bounded exit
 * history.
 */
function Crashes({ run: { last_crash: last, exits } }) {
  const isTheLast = (exit) => exit === exits.at(-1) && exit.traceback === last?.traceback;
  const listed = exits.map((exit) => ({ ...exit, output: null, traceback: isTheLast(exit) ? null : exit.traceback }));
  return html`
    <${Card} id="crashes" title="Attempts that crashed">
      <${Exits} exits=${listed} />
      ${last && !exits.length && html`<p class="remark"><${Text} text=${last.summary} /></p>`}
      ${last?.traceback && html`<pre id="traceback"><${Text} text=${last.traceback} /></pre>`}
    <//>`;
}

const Logs = ({ logs, follows }) => html`
  <${Card} id="logs" title="Logs">
    <${Scroll} label="Logs" follows=${follows} opensAtEnd>
      ${logs.map(({ at, level, text }) => html`
        <div class="logged"><${Time} at=${at} /><span class=${toneOf(level)}>${level}</span><span class="data">${text}</span></div>`)}
    <//>
  <//>`;

function Steps({ run, from, turnTo }) {
  const next = run.next_steps && new URL(run.next_steps, location).searchParams.get("from");
  const buttons = { First: from && (() => turnTo(null)), Later: next && (() => turnTo(next)) };
  return html`
    <${Card} id="steps" title="Steps and waits" tools=${html`<${Pager} buttons=${buttons} />`}>
      <${Scroll} label="Steps and waits" place=${run.steps[0]?.name}><${Timeline} run=${run} /><//>
    <//>`;
}

const valueCard = (id, title, json) =>
  html`<${Card} id=${id} title=${title}><${Scroll} label=${title}><${Value} json=${json} /><//><//>`;

export function RunPage({ name }) {
  const [stepsFrom, setStepsFrom] = useState(null);
  const poll = usePoll(withQuery(`debug/runs/${encodeURIComponent(name)}`, { steps_from: stepsFrom }));
  const show = (run) => {
    const isOpen = run.last_id === null;
    const log = { of: run, run: run.run, version: run.now ?? "ended" };
    const hasYielded = run.first_id !== null && run.first_id !== run.last_id;
    return html`
      ${run.error && html`
        <${Notice} tone=${toneOf(run.status)}><b>${run.error.reason}</b> <${Text} text=${run.error.message} /><//>`}
      <${Card} id="facts"><${Facts} of=${factsOf(run)} /><//>
      ${(run.last_crash || run.exits.length > 0) && html`<${Crashes} run=${run} />`}
      ${(run.steps.length > 0 || stepsFrom) && html`<${Steps} run=${run} from=${stepsFrom} turnTo=${setStepsFrom} />`}
      <div class="columns halves">
        <div class="stack">
          ${valueCard("message", "Message", run.message)}
          ${hasYielded && html`<${Answer} ...${log} place=${isOpen ? {} : { from: 0 }} />`}
          ${run.status === "done" && valueCard("result", "Result", run.result)}
        </div>
        <div class="stack">
          ${run.logs.length > 0 && html`<${Logs} logs=${run.logs} follows=${isOpen} />`}
          <${Events} ...${log} />
        </div>
      </div>`;
  };
  return html`
    <${Heading} kind="Run" name=${name} state=${poll.data?.status}>${poll.data && html`<${RunActions} run=${poll.data} />`}<//>
    <${Polled} poll=${poll}>${show}<//>`;
}
