// The frame around the pages: the header, whether the node answers, and which page is shown.

import { pageLink, useAddress } from "./address.js";
import { forgetTokens, heldTokens, usePoll } from "./api.js";
import { html, render, ThisNode, useLayoutEffect } from "./html.js";
import { DeadLettersPage, RunsPage, SessionsPage } from "./pages/lists.js";
import { Overview } from "./pages/overview.js";
import { RunPage } from "./pages/run.js";
import { ServicePage } from "./pages/service.js";
import { SessionPage } from "./pages/session.js";
import { SignIn } from "./pages/sign-in.js";
import { Notice, sentence, State } from "./parts.js";
import { moment } from "./units.js";

const LONGEST_SILENCE = 5000; // ms
const TABS = { "": "Overview", runs: "Runs", sessions: "Sessions", "dead-letters": "Dead letters" };
const OLD_LINK = "That link no longer works. A link lasts 15 minutes, or until the node restarts.";
const SIGNED_OUT = "You have been signed out.";

const cameByLink = new URLSearchParams(location.search).has("key");
history.replaceState(null, "", location.pathname + location.hash); // drops the sign-in key

const Missing = () => html`<${Notice}>There is no such page.<//>`;

/** Returns the page component for an address, and the navigation tab that it belongs to. */
function pageAt({ page, name }) {
  if (page === "") return [Overview, ""];
  if (page === "services" && name) return [ServicePage, ""];
  if (page === "runs") return [name ? RunPage : RunsPage, "runs"];
  if (page === "sessions") return [SessionsPage, "sessions"];
  if (page === "session" && name) return [SessionPage, "sessions"];
  return page === "dead-letters" ? [DeadLettersPage, page] : [Missing];
}

function Dashboard() {
  const address = useAddress();
  const { data: node, at, error } = usePoll("debug/node", { timeout: LONGEST_SILENCE });
  const [Page, tab] = pageAt(address);
  const key = [address.page, address.worker, address.name].join("/");
  useLayoutEffect(() => void scrollTo(0, 0), [key]);

  const isSignedOut = error?.status === 401 || (error?.status === 403 && heldTokens().read);
  const isStale = error && !isSignedOut;
  const connection = isSignedOut ? "signed out" : isStale ? "not answering" : node ? "live" : "connecting";
  const link = ([page, title]) => html`<a href=${pageLink(page)} aria-current=${page === tab ? "page" : null}>${title}</a>`;
  return html`
    <header>
      <a class="brand" href="#/"><img src="static/icon.svg" alt="" width="24" height="24" />supervisord-lite</a>
      <span id="node" class="faint">${node?.name}</span>
      ${node && !isSignedOut && html`<nav>${Object.entries(TABS).map(link)}</nav>`}
      <div class="tools">
        ${Object.keys(heldTokens()).length > 0 && html`<button onClick=${forgetTokens}>Forget token</button>`}
        <span id="connection" role="status"><${State} of=${connection} tone=${isStale ? "bad" : undefined} /></span>
      </div>
    </header>
    ${isStale && html`
      <div id="stale"><${Notice}>${sentence(error.message)}${at && ` This is how it was at ${moment(at)}.`}<//></div>`}
    <main class=${isStale ? "stale" : ""}>
      ${isSignedOut
        ? html`<${SignIn} why=${node ? SIGNED_OUT : cameByLink && OLD_LINK} />`
        : node && html`<${ThisNode.Provider} value=${node}><${Page} key=${key} ...${address} /><//>`}
    </main>`;
}

render(html`<${Dashboard} />`, document.body);
