// The events of a session or of one run, a page at a time, as a list or joined into text.
// Only one page is ever held, so a flood of events costs the tab no more than a trickle.

import { usePoll, withQuery } from "./api.js";
import { html, useMemo, useState } from "./html.js";
import { Card, Nothing, Pager, Polled, RunLink, Scroll, Tag, Time, toneOf } from "./parts.js";
import { count } from "./units.js";
import { JsonLine, stringIn, Text } from "./values.js";

const LISTED = 100; // events in a page
const JOINED = 5000;
const MOST_PIECES = 500; // pieces shown on a page of text; the rest are only in the list
const NOT_IN_AN_ANSWER = ["rewind", "done", "failed", "cancelled"];

function eventsOf({ batches }) {
  return batches.flatMap(({ id, data, voided_from, ...common }) =>
    data.map((json, i) => ({ ...common, json, id: id + i, isVoid: id + i >= (voided_from ?? Infinity) && common.event !== "rewind" })),
  );
}

/**
 * A card with one page of events. `version` must change whenever the log does. `place` is the page
 * to open at; by default the card follows the end of the log.
 */
function Paged({ id, title, of: { worker, session }, run, version, limit, place: opening = {}, empty, Body }) {
  const [place, setPlace] = useState(opening);
  const poll = usePoll(withQuery("debug/session/events", { worker, session, run, limit, ...place }), { version });
  const page = poll.data;
  const follows = !("from" in place || "before" in place);
  const [hasOlder, hasNewer] = [page?.start > page?.first_id, page?.end < page?.next_id];
  const buttons = {
    First: hasOlder && (() => setPlace({ from: 0 })),
    Earlier: hasOlder && (() => setPlace(page.start - limit > page.first_id ? { before: page.start } : { from: 0 })),
    Later: hasNewer && (() => setPlace({ from: page.end })),
    Latest: (hasNewer || (hasOlder && !follows)) && (() => setPlace({})),
  };
  const range = (hasOlder || hasNewer) && `${count(page.start)} to ${count(page.end - 1)} of ${count(page.next_id - 1)}`;
  const events = useMemo(() => page && eventsOf(page), [page]);
  const body = useMemo(() => events?.length > 0 && html`<${Body} events=${events} isOfRun=${Boolean(run)} />`, [events]);
  return html`
    <${Card} id=${id} title=${title} tools=${html`<small class="range">${range}</small><${Pager} buttons=${buttons} />`}>
      <${Polled} poll=${poll}>${() => html`
        ${page.has_expired && !hasOlder && html`<p class="remark">Events before ${count(page.first_id)} have expired or were deleted.</p>`}
        <${Scroll} label=${title} follows=${follows} opensAtEnd=${!("from" in place)} place=${follows || page.start}>
          ${body || (!page.has_expired && html`<${Nothing}>${empty}<//>`)}
        <//>`}
      <//>
    <//>`;
}

const Data = ({ of: { event, json } }) => html`
  <${JsonLine} json=${json} />
  ${event === "artifact" && html` <a href=".${JSON.parse(json).url}" download>download</a>`}`;

const List = ({ events, isOfRun }) =>
  events.map((one, i) => html`
    ${!isOfRun && one.run !== events[i - 1]?.run && html`<div key="run ${one.id}" class="of-run">run <${RunLink} run=${one.run} /></div>`}
    <div key=${one.id} class="event ${one.isVoid ? "void" : ""}">
      <span class="faint">${one.id}</span>
      <span class=${toneOf(one.event)}>${one.event}</span>
      <span class="data"><${Data} of=${one} /></span>
      ${one.isVoid ? html`<${Tag} tone="warn">voided<//>` : html`<${Time} at=${one.at} />`}
    </div>`);

function textOf({ event, json }) {
  if (event === "token") return stringIn(json);
  const text = event === "reasoning" ? JSON.parse(json)?.text : null;
  return typeof text === "string" ? text : null;
}

/** Joins consecutive text events of the same kind into one piece. */
function piecesOf(events) {
  const pieces = [];
  for (const one of events.filter(({ event }) => !NOT_IN_AN_ANSWER.includes(event))) {
    const [text, last] = [textOf(one), pieces.at(-1)];
    if (text !== null && last?.text != null && last.event === one.event && last.isVoid === one.isVoid) last.text += text;
    else pieces.push({ ...one, text });
  }
  return pieces;
}

function Joined({ events }) {
  const pieces = piecesOf(events);
  if (!pieces.length) return html`<${Nothing}>The run has yielded nothing here.<//>`;
  const piece = (one) => html`
    <div key=${one.id} class="piece ${one.isVoid ? "void" : ""} ${one.event === "reasoning" ? "faint" : ""}">
      ${one.isVoid && html`<${Tag} tone="warn">voided<//>`}
      ${one.event !== "token" && html`<${Tag}>${one.event}<//>`}
      <span class="data">${one.text === null ? html`<${Data} of=${one} />` : html`<${Text} text=${one.text} most=${JOINED * 20} />`}</span>
    </div>`;
  const more = pieces.length - MOST_PIECES;
  return html`
    <div class="prose">${pieces.slice(0, MOST_PIECES).map(piece)}</div>
    ${more > 0 && html`<p class="remark">${count(more)} more on this page are left out. The list of events has them all.</p>`}`;
}

export const Events = (what) =>
  html`<${Paged} id="events" title="Events" limit=${LISTED} empty="No events yet." Body=${List} ...${what} />`;

export const Answer = (what) =>
  html`<${Paged} id="answer" title="Answer" limit=${JOINED} empty="Nothing yet." Body=${Joined} ...${what} />`;
