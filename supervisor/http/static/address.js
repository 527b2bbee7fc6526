// The page's address, after the "#": "/PAGE/NAME?QUERY", or "WORKER/SESSION" for a session.

import { withQuery } from "./api.js";
import { useLayoutEffect, useState } from "./html.js";

export const pageLink = (page, query = {}) => withQuery(`#/${page}`, query);
export const runLink = (run) => pageLink(`runs/${encodeURIComponent(run)}`);
export const serviceLink = (name) => pageLink(`services/${encodeURIComponent(name)}`);
export const sessionLink = (worker, session) => `#${worker}/${encodeURIComponent(session)}`;

/** Decodes percent escapes and leaves invalid ones alone, as a typed address may have a stray "%". */
function decoded(text) {
  return text.replace(/(%[0-9a-f]{2})+/gi, (escapes) => {
    try {
      return decodeURIComponent(escapes);
    } catch {
      return escapes;
    }
  });
}

function read() {
  const address = location.hash.slice(1) || "/";
  if (!address.startsWith("/")) {
    const [worker, ...rest] = decoded(address).split("/");
    const session = rest.join("/");
    return session ? { page: "session", worker, name: session, query: {} } : { page: "sessions", query: { worker } };
  }
  const [, page, name, query] = address.match(/^\/([^/?]*)\/?([^?]*)(.*)/);
  return { page, name: decoded(name), query: Object.fromEntries(new URLSearchParams(query)) };
}

export function useAddress() {
  const [address, setAddress] = useState(read);
  useLayoutEffect(() => {
    const changed = () => setAddress(read());
    addEventListener("hashchange", changed);
    return () => removeEventListener("hashchange", changed);
  }, []);
  return address;
}

export function go(link) {
  location.hash = link;
}

/** Changes the address at once and without a history entry, so it can follow each keystroke in a filter. */
export function stay(link) {
  history.replaceState(null, "", link);
  dispatchEvent(new Event("hashchange"));
}
