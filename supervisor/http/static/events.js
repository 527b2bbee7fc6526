// Follows one session's log. It is read as NDJSON, as EventSource must know each event's name.

import { html, nothing } from "./dom.js";

const KEPT = 200;
const LONGEST = 2000; // characters of one event
const TONES = new Map([["done", "good"], ["failed", "bad"], ["cancelled", "warn"], ["rewind", "warn"]]);

const panel = document.getElementById("events");
let watching = new AbortController();

/** `key` is "worker/session", or empty for none. */
export async function watch(key) {
  watching.abort();
  const { signal } = (watching = new AbortController());
  document.getElementById("watching").textContent = key;
  panel.replaceChildren(nothing(key ? "No events yet." : "Choose a session in the tree."));
  const path = `sessions/${key.split("/").map(encodeURIComponent).join("/")}`;
  let cursor = 0;
  while (key && !signal.aborted) {
    try {
      const session = await (await fetch(path, { signal })).json();
      if (session.error) throw new Error(session.error.message);
      cursor = Math.max(Math.min(cursor, session.next_id), session.first_id, session.next_id - KEPT);
      const response = await fetch(`${path}/events?format=ndjson&follow=1&from=${cursor}`, { signal });
      for await (const record of records(response)) {
        if (record.error || signal.aborted) break;
        add(record);
        cursor = record.id + record.data.length;
        // Rather than fall behind a flood, skip ahead.
        if (record.data.length > KEPT) break;
      }
    } catch (error) {
      if (!signal.aborted && !panel.querySelector(".event")) panel.replaceChildren(nothing(error.message));
    }
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
}

async function* records(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let pending = "", chunk; !(chunk = await reader.read()).done; ) {
      const lines = (pending + chunk.value).split("\n");
      pending = lines.pop();
      yield* lines.filter(Boolean).map((line) => JSON.parse(line));
    }
  } finally {
    await reader.cancel();
  }
}

function add({ id, event, data }) {
  const atEnd = panel.scrollHeight - panel.scrollTop - panel.clientHeight < 30;
  const skipped = Math.max(data.length - KEPT, 0);
  panel.querySelector(".nothing")?.remove();
  panel.append(...data.slice(skipped).map((value, i) => line(id + skipped + i, event, value)));
  while (panel.children.length > KEPT) panel.firstChild.remove();
  if (atEnd) panel.scrollTop = panel.scrollHeight;
}

function line(id, name, value) {
  const text = JSON.stringify(value);
  return html(
    "div",
    { class: "event" },
    html("span", { class: "faint" }, id),
    html("span", { class: TONES.get(name) ?? "faint" }, name),
    html("span", {}, text.length > LONGEST ? `${text.slice(0, LONGEST)}…` : text),
  );
}
