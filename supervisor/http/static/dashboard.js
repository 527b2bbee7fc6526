// Polls the node, and hands what it says to the panels.

import { show } from "./dom.js";
import { watch } from "./events.js";
import { plot } from "./plot.js";
import { deadLetters, exits, totals, tree } from "./tables.js";
import { bytes, percent } from "./units.js";

const EVERY = 1000; // ms
const LONGEST_STALL = 10_000;
const CPU = { least: 10, base: 10, write: percent };
const MEMORY = { least: 2 ** 20, base: 2, write: bytes };

let rows = null;
let letters = [];

const watched = () => new URLSearchParams(`key=${location.hash.slice(1)}`).get("key");

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(LONGEST_STALL) });
  if (response.ok) return response.json();
  const hint = "signed out: open the link that `supervisord-lite dashboard` prints";
  throw new Error(response.status === 401 ? hint : (await response.json()).error.message);
}

function draw() {
  if (!rows) return;
  const width = document.getElementById("cpu").clientWidth;
  show("node", rows[0].node);
  show("totals", totals(rows, letters));
  show("tree", tree(rows, watched()));
  show("cpu", plot(rows, "cpu_percent", CPU, width));
  show("memory", plot(rows, "rss_bytes", MEMORY, width));
  show("exits", exits(rows));
  show("dead-letters", deadLetters(letters));
}

function report(state, text) {
  Object.assign(document.getElementById("connection"), { className: `state ${state}`, textContent: text });
}

async function poll() {
  if (!document.hidden) {
    try {
      // In this order, the tree stays live while the store is down.
      rows = await get("debug/actors?history=1");
      letters = await get("debug/dead-letters");
      report("running", "live");
    } catch (error) {
      report("failed", error.name === "Error" ? error.message : "not answering");
    }
  }
  setTimeout(poll, EVERY);
  draw();
}

history.replaceState(null, "", location.pathname + location.hash); // drops the sign-in key
addEventListener("resize", draw);
addEventListener("hashchange", () => {
  watch(watched());
  draw();
});
watch(watched());
poll();
