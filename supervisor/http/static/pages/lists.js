// The pages that find runs, sessions and dead letters. Their filters are in the address.

import { go, pageLink, runLink, stay } from "../address.js";
import { usePoll, withQuery } from "../api.js";
import { html, ThisNode, useContext } from "../html.js";
import { Card, Heading, Nothing, Pager, Polled } from "../parts.js";
import { Letters, Runs, Sessions } from "../tables.js";
import { count, countUpTo, sum } from "../units.js";

const LIMIT = 50;
const STATUSES = ["running", "waiting", "parked", "delayed", "done", "failed", "cancelled"];
const AGES = { "15m": "Last 15 minutes", "1h": "Last hour", "24h": "Last 24 hours", "7d": "Last 7 days" };

/** A drop-down filter. A `value` from the address that is not among the `options` is added to them. */
function Choice({ label, any, options, value = "", change, names = {} }) {
  const values = new Set([...(any ? [""] : []), ...options, value]);
  return html`
    <select aria-label=${label} value=${value} onChange=${({ target }) => change(target.value)}>
      ${[...values].map((one) => html`<option value=${one}>${one ? (Object.hasOwn(names, one) ? names[one] : one) : any}</option>`)}
    </select>`;
}

/** Gives a function that sets one of the page's filters, and one that draws its paging buttons. */
function controls(page, filters, cursorName, cursor) {
  const filter = (name) => (value) => stay(pageLink(page, { ...filters, [name]: value }));
  const turnTo = (place) => () => {
    go(pageLink(page, { ...filters, [cursorName]: place }));
    scrollTo(0, 0);
  };
  const pager = (next, first = "Newest", following = "Older") =>
    html`<div class="foot"><${Pager} buttons=${{ [first]: cursor && turnTo(null), [following]: next && turnTo(next) }} /></div>`;
  return [filter, pager];
}

const cursorIn = (next, name) => next && new URL(next, location).searchParams.get(name);

export function RunsPage({ query: { worker, status, since, before } }) {
  const { workers } = useContext(ThisNode);
  const [filter, pager] = controls("runs", { worker, status, since }, "before", before);
  const poll = usePoll(withQuery("runs", { worker, status, since, before, limit: LIMIT }));
  const open = (event) => {
    event.preventDefault();
    go(runLink(event.target.elements.run.value.trim()));
  };
  return html`
    <${Heading} name="Runs">
      <${Choice} label="Worker" any="All workers" options=${workers} value=${worker} change=${filter("worker")} />
      <${Choice} label="Status" any="Any status" options=${STATUSES} value=${status} change=${filter("status")} />
      <${Choice} label="Since" any="Any time" options=${Object.keys(AGES)} names=${AGES} value=${since} change=${filter("since")} />
      <form onSubmit=${open}><input name="run" type="search" aria-label="Run id" placeholder="Go to a run by its id" required /></form>
    <//>
    <${Polled} poll=${poll}>${({ runs, next }) => html`
      <${Card} id="runs"><${Runs} runs=${runs} empty="No run matches." />${pager(cursorIn(next, "before"))}<//>`}
    <//>`;
}

function SessionsOf({ worker, prefix = "", after }) {
  const { workers } = useContext(ThisNode);
  const [filter, pager] = controls("sessions", { worker, prefix }, "after", after);
  const poll = usePoll(withQuery(`sessions/${encodeURIComponent(worker)}`, { prefix, after, limit: LIMIT }));
  return html`
    <${Heading} name="Sessions">
      <${Choice} label="Worker" options=${workers} value=${worker} change=${filter("worker")} />
      <input type="search" aria-label="Name starts with" placeholder="Name starts with…" autocapitalize="off" value=${prefix}
        onInput=${({ target }) => filter("prefix")(target.value)} />
    <//>
    <${Polled} poll=${poll}>${({ sessions, next }) => html`
      <${Card} id="sessions">
        <${Sessions} sessions=${sessions} empty="No session of ${worker} matches." />
        ${pager(cursorIn(next, "after"), "First", "Next")}
      <//>`}
    <//>`;
}

export function SessionsPage({ query }) {
  const { workers } = useContext(ThisNode);
  if (workers.length) return html`<${SessionsOf} worker=${query.worker || workers[0]} prefix=${query.prefix} after=${query.after} />`;
  return html`<${Heading} name="Sessions" /><${Card}><${Nothing}>This node has no worker, so it has no sessions.<//><//>`;
}

export function DeadLettersPage({ query: { worker, before } }) {
  const { workers, counted_to } = useContext(ThisNode);
  const [filter, pager] = controls("dead-letters", { worker }, "before", before);
  const poll = usePoll(withQuery("debug/failures", { worker, before, limit: LIMIT }));
  const show = ({ counts, failed, refused, before: next }) => {
    const refusals = sum(counts.map((one) => one.refused + one.dropped));
    return html`
      <${Card} id="failed" title="Failed runs" tools=${html`<small>${countUpTo(counts.map((one) => one.failed), counted_to)}</small>`}>
        <${Letters} letters=${failed} empty="No failed run is waiting to be retried." />
        ${pager(next)}
      <//>
      <${Card} id="refused" title="Refused messages"
        tools=${html`<small>${refusals > refused.length && `the latest ${refused.length} of `}${count(refusals)}</small>`}>
        ${refused.length > 0 && html`<p class="remark">These were never accepted, so their senders have to send them again.</p>`}
        <${Letters} letters=${refused} empty="No message has been refused." />
      <//>`;
  };
  return html`
    <${Heading} name="Dead letters">
      <${Choice} label="Worker" any="All workers" options=${workers} value=${worker} change=${filter("worker")} />
    <//>
    <${Polled} poll=${poll}>${show}<//>`;
}
