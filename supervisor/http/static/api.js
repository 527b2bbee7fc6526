// Makes requests to the node. Pages poll instead of streaming, because all of a browser's tabs share
// six connections to a host.
//
// The sign-in cookie can only read. A token that may do more is kept for this tab alone, and is sent
// in a header. A browser never adds that header by itself, so another site can't act with it.

import { useEffect, useRef, useState } from "./html.js";

const SHORTEST_PAUSE = 1000; // ms
const LONGEST_PAUSE = 15_000;
const PAUSE_PER_WORK = 5; // pause for this many times as long as the last request took
const VERSION_CHECK = 100; // ms between checks of whether a poll's `version` has changed
const USUAL_TIMEOUT = 15_000;
const TOKENS = `tokens for ${location.pathname}`;

/** A failed request. `status` is the HTTP status, or 0 if the node did not answer. */
class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A path with a query, without the parameters that have no value. */
export function withQuery(path, parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));
  return query.size ? `${path}?${query}` : path;
}

async function request(path, token, options) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response, text;
  try {
    response = await fetch(path, { cache: "no-store", headers, ...options });
    text = await response.text();
  } catch {
    throw new Refusal(0, "the node is not answering");
  }
  if (!response.headers.get("content-type")?.startsWith("application/json")) {
    throw new Refusal(0, `a proxy or other server in front of the node answered ${response.status}`);
  }
  if (!response.ok) throw new Refusal(response.status, JSON.parse(text).error?.message ?? text);
  return JSON.parse(text);
}

/** The tokens that this tab has been given, as `{read, control}`. Either may be missing. */
export const heldTokens = () => JSON.parse(sessionStorage.getItem(TOKENS)) ?? {};

function setTokens(tokens) {
  sessionStorage.setItem(TOKENS, JSON.stringify(tokens));
  refresh();
}

/** Keeps the token if the node says that it allows `right`, and otherwise throws. */
export async function holdToken(value, right) {
  const unknown = new Refusal(401, "this node does not know that token");
  if (!/^[ -~]+$/.test(value)) throw unknown; // it could not be sent in a header
  const { allow, workers, by_cookie } = await request("debug/access", value).catch((error) => {
    throw error.status === 401 ? unknown : error;
  });
  if (by_cookie) throw unknown;
  if (!allow.includes(right)) throw new Refusal(403, `that token does not allow "${right}"`);
  if (right === "read" && workers) throw new Refusal(403, "that token is for some workers only");
  setTokens({ ...heldTokens(), [right]: value, ...(allow.includes("control") && { control: value }) });
}

export const forgetTokens = () => setTokens({});

export async function post(path, body) {
  try {
    return await request(path, heldTokens().control, { method: "POST", body });
  } catch (error) {
    const wantsAnother = error.status === 401 || error.status === 403;
    if (wantsAnother) setTokens({ read: heldTokens().read });
    throw error;
  } finally {
    refresh();
  }
}

const sleepers = new Set();

/** Wakes every poll, so that it runs now. */
function refresh() {
  for (const wake of [...sleepers]) wake();
}

function sleep(milliseconds) {
  const { promise, resolve } = Promise.withResolvers();
  const wake = () => {
    clearTimeout(timer);
    sleepers.delete(wake);
    resolve();
  };
  const timer = setTimeout(wake, milliseconds);
  sleepers.add(wake);
  return promise;
}

document.addEventListener("visibilitychange", refresh);

/**
 * Polls `path` while the tab is visible, and returns `{data, at, error, isGone}`.
 * After a failure, `data` is the last answer, received at `at`. If the failure is a 404 for
 * something that existed, `isGone` is set and there is no `data`.
 * With a `version`, it asks again only when that has changed.
 */
export function usePoll(path, { version, timeout = USUAL_TIMEOUT } = {}) {
  const [state, setState] = useState({});
  const wanted = useRef();
  wanted.current = version;
  useEffect(() => {
    const leaving = new AbortController();
    let last = {};

    async function ask() {
      const asked = wanted.current;
      const signal = AbortSignal.any([leaving.signal, AbortSignal.timeout(timeout)]);
      try {
        last = { data: await request(path, heldTokens().read, { signal }), at: new Date(), asked };
      } catch (error) {
        const isGone = error.status === 404 && Boolean(last.data || last.isGone);
        last = isGone ? { error, isGone } : { data: last.data, at: last.at, error };
      }
      if (!leaving.signal.aborted) setState(last);
    }

    (async () => {
      while (!leaving.signal.aborted) {
        const began = performance.now();
        const isCurrent = last.asked !== undefined && last.asked === wanted.current;
        const isUnseen = document.hidden && last.data;
        if (!isCurrent && !isUnseen) await ask();
        const work = last.error ? 0 : performance.now() - began;
        const least = last.asked === undefined ? SHORTEST_PAUSE : VERSION_CHECK;
        await sleep(Math.min(Math.max(least, work * PAUSE_PER_WORK), LONGEST_PAUSE));
      }
    })();
    return () => leaving.abort();
  }, [path]);
  return state;
}
