// The form for a message and its attachments. The message goes to a session, or starts one.

import { useContext, useEffect, useLayoutEffect, useRef } from "preact/hooks";
import { at, explainName, post } from "./api.js";
import { deliverAll, edit, isBlank, moveTo, send, useDraft, useOutbox } from "./drafts.js";
import { check, checkReadable, isImage, partsOf } from "./files.js";
import { linkTo, visible } from "./format.js";
import { useAction, useEvent, useKept } from "./hooks.js";
import { forgetFile, keepFile, kept } from "./kept.js";
import { Access, Bar, Icon, IconButton, Problem, html } from "./ui.js";

/** The session that was just started, whose box takes the focus so that the person can type on. */
let justStarted = null;

/** A phone's keyboard has no Shift+Enter, so there Enter stays a new line. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export function Start() {
  const [name, setName] = useKept("name", "");
  const view = useRef(),
    uploadedTo = useRef(); // The session that an upload from this form has started, whose name is therefore not taken.
  async function start(message) {
    // The name takes no words from the message, since a hook may refuse those, and a name is never encrypted.
    const session = kept("name")?.trim() || `chat-${message.id.slice(0, 8)}`;
    const isNew = () => uploadedTo.current !== session;
    await deliver(session, message, isNew, () => (uploadedTo.current = session)).catch(explainName);
    moveTo(session);
    setName(null);
    if (!view.current) return;
    justStarted = session;
    location.hash = linkTo(session);
    // The browser's own event comes later, and a key that was pressed in between would go to the old box.
    dispatchEvent(new HashChangeEvent("hashchange"));
  }
  useEffect(() => view.current.querySelector("textarea").focus(), []);
  return html`
    <${Bar} title="New session" />
    <div class="start" ref=${view}>
      <h2>What should the agent do?</h2>
      <${Outbox} session="" />
      <${Composer} session="" start=${start} />
      <input aria-label="Name of the session" placeholder="Name this session (optional)" value=${name}
        onInput=${(event) => setName(event.target.value)} />
    </div>
  `;
}

async function deliver(session, { id, text, files }, isNew = () => false, onUpload) {
  const parts = await partsOf(files, session, () => isNew() && { new_for: id }, onUpload);
  if (text.trim()) parts.unshift({ type: "text", text });
  const input = { id, type: "external-input", payload: files.length ? parts : text };
  await post(at(session, "inputs") + (isNew() ? "?new=true" : ""), input);
}

/** The messages that the person has sent, and that the log does not show yet. */
export const Outbox = ({ session, fates }) =>
  useOutbox(session)
    .filter(({ id }) => !fates?.has(id))
    .map(({ id, text, files, isSent }) => html`
      <div key=${id} class="input is-waiting ${isSent ? "" : "is-sending"}">
        ${files.map(({ name }) => html`<span class="small">${visible(name)}</span>`)}
        <p dir="auto">${text}</p>
        <span class="small">${isSent ? "Sent" : "Sending…"}</span>
      </div>
    `);

/** Sends to `session`. For a session that has yet to be started, `start` delivers the message. */
export function Composer({ session, start, onSend, interrupt }) {
  const draft = useDraft(session),
    unsent = useOutbox(session).findLast((message) => !message.isSent);
  const sending = useAction(),
    attaching = useAction(),
    picker = useRef(),
    box = useRef(),
    mostBytes = useContext(Access).max_file_bytes;
  // This also takes up a delivery that a reload has cut short.
  useLayoutEffect(() => {
    if (unsent) sending.run(() => deliverAll(session, start ?? ((message) => deliver(session, message))));
  }, [unsent]);
  // A message that failed is in the box. Once it has left the box, the error is about nothing.
  useEffect(() => void ((isBlank(draft) || !draft.returned) && sending.clearError()));
  useLayoutEffect(() => {
    if (justStarted === session) box.current.focus();
    justStarted = null;
  }, []);

  function attach([...given]) {
    attaching.run(async () => {
      check([...draft.files, ...given], mostBytes);
      // They join the draft at once, so that an Enter right after a paste takes them along.
      edit(session, { files: [...draft.files, ...given.map(keepFile)] });
      await Promise.all(given.map(checkReadable));
    });
  }
  function detach(file) {
    edit(session, { files: draft.files.filter((other) => other !== file) });
    forgetFile(file);
    attaching.clearError();
  }
  function takePicked({ target }) {
    attach(target.files);
    target.value = "";
  }
  function takePasted({ clipboardData: { files, types } }) {
    // A spreadsheet or a word processor copies its text along with a picture of that text.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (files.length && !isText) attach(files);
  }
  // A file may be dropped anywhere. The browser would otherwise leave the page to show it.
  useEvent(window, "dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  useEvent(window, "drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  });
  function submit(event) {
    event.preventDefault();
    if (isBlank(draft)) return;
    attaching.clearError();
    send(session);
    onSend?.();
  }

  return html`
    <${Problem} error=${attaching.error ?? sending.error} />
    <form class="composer" onSubmit=${submit}>
      ${draft.files.length > 0 && html`
        <div class="attached">
          ${draft.files.map((file) => html`
            <button type="button" aria-label="Remove ${file.name}" onClick=${() => detach(file)}>
              <${Icon} name=${isImage(file) ? "image" : "file"} /><span>${visible(file.name)}</span>
              <${Icon} name="cross" />
            </button>
          `)}
        </div>
      `}
      <input type="file" multiple hidden ref=${picker} onChange=${takePicked} />
      <${IconButton} icon="attach" label="Attach files" onClick=${() => picker.current.click()} />
      <textarea rows="1" dir="auto" aria-label="Message" placeholder="Message the agent" ref=${box} value=${draft.text}
        onInput=${(event) => edit(session, { text: event.target.value })} onKeyDown=${submitOnEnter}
        onPaste=${takePasted} />
      ${interrupt && html`<${IconButton} class="" icon="stop" label="Interrupt" isNamed onClick=${interrupt} />`}
      <${IconButton} type="submit" class="primary" icon="send" label="Send" disabled=${isBlank(draft)} />
    </form>
  `;
}
