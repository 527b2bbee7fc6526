// Shows users' values. They come as JSON text and are never parsed whole, so a number keeps every
// digit and an object keeps its order.

import { html, useMemo, useState } from "./html.js";
import { count } from "./units.js";

const LONGEST_BLOCK = 20_000; // characters that are shown before someone asks for the rest
const LONGEST_LINE = 200;
const DEEPEST = 20; // levels that are indented

/** The string that the JSON stands for, or null if it is another kind of value. */
export const stringIn = (json) => (json.startsWith('"') ? JSON.parse(json) : null);

function endOfString(json, start) {
  let at = start + 1;
  while (at < json.length && json[at] !== '"') at += json[at] === "\\" ? 2 : 1;
  return at + 1;
}

/** Reformats JSON with even spacing, and decodes its `\u` escapes. Stops after `most` characters. */
function laidOut(json, most, isIndented) {
  const marks = /[{[]\s*[}\]]|["{}[\],:]|[^\s"{}[\],:]+/g;
  let [text, depth] = ["", 0];
  const line = (otherwise = "") => (isIndented ? `\n${"  ".repeat(Math.min(depth, DEEPEST))}` : otherwise);
  for (let found; text.length <= most && (found = marks.exec(json)); ) {
    const [mark] = found;
    if (mark === '"') {
      marks.lastIndex = endOfString(json, found.index);
      text += JSON.stringify(JSON.parse(json.slice(found.index, marks.lastIndex)));
    } else if (mark === "{" || mark === "[") {
      depth += 1;
      text += mark + line();
    } else if (mark === "}" || mark === "]") {
      depth -= 1;
      text += line() + mark;
    } else {
      text += mark === "," ? `,${line(" ")}` : mark === ":" ? ": " : mark;
    }
  }
  return text;
}

/**
 * Shows up to `most` characters, and a button for the rest. `write(most)` returns the text, and may
 * stop early once it has more than `most` characters.
 */
function Clipped({ source, write, most }) {
  const [isWhole, setWhole] = useState(false);
  const text = useMemo(() => write(isWhole ? Infinity : most), [source, isWhole]);
  if (isWhole || text.length <= most) return text;
  const label = `… show all${source.length > LONGEST_BLOCK ? ` ${count(source.length)} characters` : ""}`;
  return html`${text.slice(0, most)}<button class="show-all" onClick=${() => setWhole(true)}>${label}</button>`;
}

export const Text = ({ text, most = LONGEST_BLOCK }) => html`<${Clipped} source=${text} most=${most} write=${() => text} />`;

export const Line = ({ text }) => html`<${Text} text=${text} most=${LONGEST_LINE} />`;

export const JsonLine = ({ json }) =>
  html`<code><${Clipped} source=${json} most=${LONGEST_LINE} write=${(most) => laidOut(json, most, false)} /></code>`;

/** A string is shown as the text that it is, and any other value as indented JSON. */
export function Value({ json }) {
  const text = useMemo(() => stringIn(json), [json]);
  if (text) return html`<div class="prose"><${Text} text=${text} /></div>`;
  return html`<pre><${Clipped} source=${json} most=${LONGEST_BLOCK} write=${(most) => laidOut(json, most, true)} /></pre>`;
}
