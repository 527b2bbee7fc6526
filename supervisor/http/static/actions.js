// The retry, cancel, signal and restart buttons. Each asks for confirmation, and for a token if this
// tab has none that allows `control`.

import { go, runLink } from "./address.js";
import { heldTokens, holdToken, post, withQuery } from "./api.js";
import { html, ThisNode, useContext, useLayoutEffect, useRef, useState } from "./html.js";
import { Notice, sentence } from "./parts.js";

export const TokenField = ({ right }) => html`
  <label>
    <span>A token that allows <code>${right}</code></span>
    <input name="token" type="password" autocomplete="off" required />
    <small>By default, the node's own token is in <code>.supervisord-lite/token</code>. Only this tab keeps it.</small>
  </label>`;

/**
 * Returns a form's `submit` handler, which calls `act` with the fields, and its busy state and
 * error notice.
 */
export function useSubmit(act) {
  const [{ isBusy, error }, setProgress] = useState({});
  async function submit(event) {
    event.preventDefault();
    setProgress({ isBusy: true });
    try {
      await act(Object.fromEntries(new FormData(event.currentTarget)));
      setProgress({});
    } catch (error) {
      setProgress({ error });
    }
  }
  return { submit, isBusy, trouble: error && html`<${Notice}>${sentence(error.message)}<//>` };
}

function Dialog({ label, question, act, close, children }) {
  const mayControl = useContext(ThisNode).allow.includes("control") || heldTokens().control;
  const dialog = useRef();
  useLayoutEffect(() => dialog.current.showModal(), []);
  const { submit, isBusy, trouble } = useSubmit(async ({ token, ...fields }) => {
    if (token !== undefined) await holdToken(token.trim(), "control");
    await act(fields);
    dialog.current?.close();
  });
  return html`
    <dialog ref=${dialog} onClose=${close} aria-label=${question}>
      <form onSubmit=${submit}>
        <h2>${question}</h2>
        ${children}
        ${!mayControl && html`<${TokenField} right="control" />`}
        ${trouble}
        <div class="tools">
          <button type="button" onClick=${() => dialog.current.close()}>Close</button>
          <button class="primary" disabled=${isBusy}>${isBusy ? "Working…" : label}</button>
        </div>
      </form>
    </dialog>`;
}

/**
 * A button that opens a dialog. The dialog stays open even if the action is no longer `offered`, so
 * that its outcome can be read.
 */
function Action({ offered = true, ...dialog }) {
  const [isOpen, setOpen] = useState(false);
  return html`
    ${offered && html`<button onClick=${() => setOpen(true)}>${dialog.label}</button>`}
    ${isOpen && html`<${Dialog} ...${dialog} close=${() => setOpen(false)} />`}`;
}

export const Restart = ({ name }) => html`
  <${Action} label="Restart" question="Restart ${name}?" act=${() => post(`services/${encodeURIComponent(name)}/restart`)}>
    <p>Its processes on this node are replaced one at a time. If it is stopped, it is started.</p>
  <//>`;

/**
 * The signal form's fields. The name is set only once, so that a poll can't overwrite what the user
 * types.
 */
function SignalFields({ awaited }) {
  const [name] = useState(awaited);
  return html`
    <label>Name <input name="name" defaultValue=${name} required /></label>
    <label>Value, as JSON <textarea name="value" rows="3" defaultValue="true" /></label>`;
}

export function RunActions({ run }) {
  const path = `runs/${run.run}`;
  const isOpen = run.last_id === null;
  const awaited = run.steps.find(({ kind, status }) => kind === "signal" && status === "waiting")?.name;
  const signal = ({ name, value }) => post(`${path}/signals/${encodeURIComponent(name)}`, value);
  const retry = async ({ fresh }) => go(runLink((await post(withQuery(`${path}/retry`, { fresh }))).run));
  async function cancel() {
    if (!(await post(`${path}/cancel`)).cancelled) throw new Error("the run had ended already");
  }
  return html`
    <${Action} offered=${isOpen} label="Signal" question="Send this run a signal" act=${signal}>
      <${SignalFields} awaited=${awaited ?? run.waiting_for?.match(/^signal:(.*)/s)?.[1]} />
    <//>
    <${Action} offered=${isOpen} label="Cancel run" question="Cancel this run?" act=${cancel}>
      <p>The run ends as cancelled, and can't be resumed.</p>
    <//>
    <${Action} offered=${run.dead_letter} label="Retry" question="Retry this run?" act=${retry}>
      <p>Its message is sent again as a new run, which goes on from the last checkpoint and the finished steps.</p>
      <label class="check"><input type="checkbox" name="fresh" value="1" /> Start afresh, without the checkpoint and steps</label>
    <//>`;
}
