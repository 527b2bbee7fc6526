// The small pieces that all pages are made of.

import { runLink, sessionLink } from "./address.js";
import { html, useEffect, useLayoutEffect, useRef } from "./html.js";
import { moment } from "./units.js";

const TONES = new Map(
  Object.entries({
    good: "running done live",
    busy: "parked waiting delayed",
    warn: "starting backoff stopping interrupted cancelled rewind warning connecting",
    bad: "failed error critical",
  }).flatMap(([tone, words]) => words.split(" ").map((word) => [word, tone])),
);
const NEAR_THE_END = 30; // pixels

/** The class that colours a state, a status, an event's name or a log level. */
export const toneOf = (word) => TONES.get(word) ?? "faint";

export const State = ({ of, tone = toneOf(of) }) => html`<span class="state ${tone}">${of}</span>`;

export const Tag = ({ tone = "faint", children }) => html`<span class="tag ${tone}">${children}</span>`;

export const Nothing = ({ children }) => html`<p class="nothing">${children}</p>`;

export const Notice = ({ tone = "bad", children }) => html`<p class="notice ${tone}" role="alert">${children}</p>`;

export const Time = ({ at }) => at && html`<time datetime=${at} title=${at}>${moment(at)}</time>`;

export const RunLink = ({ run }) => html`<a class="id" href=${runLink(run)} title=${run}>…${run.slice(-8)}</a>`;

export const SessionLink = ({ of: { worker, session } }) =>
  html`<a href=${sessionLink(worker, session)}>${worker}/${session}</a>`;

export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${/[.?!]$/.test(text) ? "" : "."}`;

export const Card = ({ id, title, tools, children }) => html`
  <section id=${id}>
    ${(title || tools) && html`<div class="bar">${title && html`<h2>${title}</h2>`}${tools}</div>`}
    ${children}
  </section>`;

/** A page's heading, which is its tab's title too. `children` go beside it. */
export function Heading({ kind, name, state, children }) {
  useEffect(() => {
    document.title = `${[kind, name].filter(Boolean).join(" ")} · supervisord-lite`;
  }, [kind, name]);
  return html`
    <div class="heading">
      <h1>${kind && html`<span class="faint">${kind} </span>`}${name}</h1>
      ${state && html`<${State} of=${state} />`}
      <div class="tools">${children}</div>
    </div>`;
}

/** A list of names and values. Entries with no value are left out. */
export const Facts = ({ of }) => html`
  <dl class="facts">
    ${Object.entries(of).map(([name, value]) => value && html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;

/** Renders a poll's data with the function that is its child. After an error, the old data is greyed out. */
export function Polled({ poll: { data, at, error, isGone }, children: show }) {
  const trouble = isGone
    ? "This has been deleted, or has expired, since the page was opened."
    : error && sentence(error.message) + (data ? ` This is how it was at ${moment(at)}.` : "");
  return html`
    ${trouble && html`<${Notice} tone=${error.status ? "bad" : "bad unanswered"}>${trouble}<//>`}
    <div class="polled ${error ? "stale" : ""}">${data ? show(data) : !error && html`<${Nothing}>Loading…<//>`}</div>`;
}

/**
 * A box that scrolls. If it `follows`, it stays at its end until someone scrolls up.
 * When `place` changes it starts anew, at its end if it `opensAtEnd`.
 */
export function Scroll({ label, follows, opensAtEnd = follows, place, children }) {
  const box = useRef();
  const old = box.current;
  const wasAtEnd = old && old.scrollHeight - old.scrollTop - old.clientHeight < NEAR_THE_END;
  useLayoutEffect(() => {
    box.current.scrollTop = opensAtEnd ? box.current.scrollHeight : 0;
  }, [place]);
  useLayoutEffect(() => {
    if (follows && wasAtEnd) box.current.scrollTop = box.current.scrollHeight;
  });
  return html`<div class="scroll" ref=${box} tabindex="0" role="group" aria-label=${label}>${children}</div>`;
}

/** A row of buttons. `buttons` maps each label to a click handler; a button with no handler is disabled. */
export const Pager = ({ buttons }) =>
  Object.values(buttons).some(Boolean) &&
  html`<div class="buttons">
    ${Object.entries(buttons).map(([label, act]) => html`<button disabled=${!act} onClick=${act}>${label}</button>`)}
  </div>`;
