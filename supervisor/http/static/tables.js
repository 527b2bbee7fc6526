// The tables of runs, sessions and dead letters.

import { runLink, sessionLink } from "./address.js";
import { html } from "./html.js";
import { RunLink, State, Tag, Time } from "./parts.js";
import { Table } from "./table.js";
import { Condition, Mailbox } from "./tree.js";
import { count, moment, took } from "./units.js";
import { Line } from "./values.js";

/** What an open run waits for, and until when. */
export const waitOf = ({ waiting_for, runnable_at }) =>
  [waiting_for && `for ${waiting_for}`, runnable_at && `until ${moment(runnable_at)}`].filter(Boolean).join(", ");

/** How long a run took from its acceptance to its end, including all its waits and attempts. */
export function lengthOf({ times: { store } }) {
  return store.settled && took((Date.parse(store.settled) - Date.parse(store.submitted)) / 1000);
}

const why = ({ reason, message }, tone) => html`<${Tag} tone=${tone}>${reason}<//> <${Line} text=${message ?? ""} />`;

function remarkOn(run) {
  if (!run.error) return waitOf(run);
  const retry = run.retried_as && html` <small>retried as <${RunLink} run=${run.retried_as} /></small>`;
  return [why(run.error, run.status === "failed" ? "bad" : "faint"), retry];
}

const RUN = ["Run", "short", ({ run }) => run && html`<${RunLink} run=${run} />`];
const SESSION = ["Session", "main", ({ worker, session }) => html`<span class="name">${worker}/${session}</span>`];
const OF_A_RUN = [
  ["Status", "short", (run) => html`<${State} of=${run.status} />`],
  ["Accepted", "number", (run) => html`<${Time} at=${run.times.store.submitted} />`],
  ["Took", "number", lengthOf],
  ["Attempts", "number", (run) => run.attempts > 1 && html`<span class="warn">${run.attempts}</span>`],
  ["", "long", remarkOn],
];

export const Runs = ({ runs, ofOneSession, empty }) => html`
  <${Table} columns=${ofOneSession ? [RUN, ...OF_A_RUN] : [RUN, SESSION, ...OF_A_RUN]} rows=${runs} empty=${empty}
    keyOf=${({ run }) => run} linkOf=${({ run }) => runLink(run)} />`;

const linkToSession = ({ worker, session }) => sessionLink(worker, session);

const SESSIONS = [
  ["Session", "main", (one) => html`<a href=${linkToSession(one)}>${one.session}</a> ${one.job && html`<small>job</small>`}`],
  ["State", "words", (one) => html`<${Condition} row=${one} />`],
  ["Last used", "number", (one) => one.used_at && html`<${Time} at=${one.used_at} />`],
  ["Handled", "number", (one) => count(one.handled)],
  ["Restarts", "number", (one) => one.restarts > 0 && html`<span class="warn">${count(one.restarts)}</span>`],
  ["Mailbox", "number", (one) => one.mailbox_len > 0 && html`<${Mailbox} of=${one} />`],
];

export const Sessions = ({ sessions, empty }) =>
  html`<${Table} columns=${SESSIONS} rows=${sessions} empty=${empty} keyOf=${(one) => one.session} linkOf=${linkToSession} />`;

const OF_A_LETTER = [
  SESSION,
  ["At", "number", ({ at }) => html`<${Time} at=${at} />`],
  ["Why", "long", (letter) => why(letter, "bad")],
];

/**
 * A table of dead letters. A refused message has no run id or other unique field, so its index is
 * its key.
 */
export function Letters({ letters, empty }) {
  const rows = letters.map((letter, i) => ({ ...letter, key: letter.run ?? `refusal ${i}` }));
  return html`
    <${Table} columns=${letters.some(({ run }) => run) ? [RUN, ...OF_A_LETTER] : OF_A_LETTER} rows=${rows} empty=${empty}
      keyOf=${({ key }) => key} linkOf=${(letter) => (letter.run ? runLink(letter.run) : linkToSession(letter))} />`;
}
