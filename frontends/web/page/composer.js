// The form for a message and its attachments. The message goes to a session, or starts one.

import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { at, explainName, post, randomId } from "./api.js";
import { check, filePart, imagePart, isImage } from "./files.js";
import { linkTo, visible } from "./format.js";
import { useAction, useEvent, useKept } from "./hooks.js";
import { logOf } from "./log.js";
import { Access, Bar, Icon, IconButton, Problem, html } from "./ui.js";

/** A phone's keyboard has no Shift+Enter, so there Enter stays a new line. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export function Start() {
  const [name, setName] = useState("");
  // The name takes no words from the message, since a hook may refuse those, and a name is listed and never encrypted.
  const logFor = (id) => logOf(name.trim() || `chat-${id.slice(0, 8)}`);
  useEffect(() => document.querySelector(".composer textarea").focus(), []);
  return html`
    <${Bar} title="New session" />
    <div class="start">
      <h2>What should the agent do?</h2>
      <${Composer} logFor=${logFor} sent=${(log) => (location.hash = linkTo(log.session))} />
      <input aria-label="Name of the session" placeholder="Name this session (optional)" value=${name}
        onInput=${(event) => setName(event.target.value)} />
    </div>
  `;
}

/** Sends to the session of `log`. Without `log`, it starts the session that `logFor` picks for the message. */
export function Composer({ log, logFor = () => log, sent, interrupt }) {
  // A draft keeps its id until it is edited, so sending it again after a lost reply delivers it once.
  const [draft, setDraft] = useKept(`draft ${log?.session ?? ""}`, { text: "", id: randomId() });
  const [files, setFiles] = useState([]);
  const [uploading, setUploading] = useState(null);
  const action = useAction(),
    picker = useRef(),
    started = useRef(), // The session that an upload from this form has started, whose name is therefore not taken.
    mostBytes = useContext(Access).max_file_bytes;
  const isBusy = action.state === "busy",
    isEmpty = !draft.text.trim() && !files.length;
  function edit(text, attached = files) {
    setDraft({ text, id: randomId() });
    setFiles(attached);
  }
  useEffect(() => {
    if (!log?.returned) return;
    edit([log.returned.text, draft.text].filter(Boolean).join("\n"), [...log.returned.files, ...files]);
    log.returned = null;
  }, [log?.returned]);

  function attach(more) {
    if (isBusy) return;
    const all = [...files, ...more];
    action.run(() => check(all, mostBytes).then(() => edit(draft.text, all)));
  }
  function takeFiles(event, given) {
    if (!given.files.length) return;
    event.preventDefault();
    attach(given.files);
  }
  function takePicked({ target }) {
    attach(target.files);
    target.value = "";
  }
  // A file may be dropped anywhere. The browser would otherwise leave the page to show it.
  useEvent(window, "dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  useEvent(window, "drop", (event) => takeFiles(event, event.dataTransfer));

  async function send({ id, text }, session) {
    const isNew = () => !log && started.current !== session;
    await check(files, mostBytes);
    const parts = text.trim() ? [{ type: "text", text }] : [];
    for (const file of files) {
      setUploading(file);
      parts.push(await (isImage(file) ? imagePart(file) : filePart(file, session, isNew() && { new_for: id })));
      if (!isImage(file)) started.current = session;
    }
    const input = { id, type: "external-input", payload: files.length ? parts : text };
    await post(at(session, "inputs") + (isNew() ? "?new=true" : ""), input);
  }
  function submit(event) {
    event.preventDefault();
    if (isEmpty || isBusy) return;
    const { id, text } = draft,
      target = logFor(id);
    action.run(async () => {
      const sending = send(draft, target.session).finally(() => setUploading(null));
      await (log ? sending : sending.catch(explainName));
      edit("", []);
      target.expect(id, { text, files });
      sent(target);
    });
  }

  return html`
    <${Problem} error=${action.error} />
    <form class="composer" onSubmit=${submit}>
      ${files.length > 0 && html`
        <div class="attached">
          ${files.map((file, index) => html`
            <button type="button" aria-label="Remove ${file.name}" disabled=${isBusy}
              onClick=${() => edit(draft.text, files.toSpliced(index, 1))}>
              <${Icon} name=${isImage(file) ? "image" : "file"} /><span>${visible(file.name)}</span>
              <${Icon} name=${file === uploading ? "spinner" : "cross"} />
            </button>
          `)}
        </div>
      `}
      <input type="file" multiple hidden ref=${picker} onChange=${takePicked} />
      <${IconButton} icon="attach" label="Attach files" disabled=${isBusy} onClick=${() => picker.current.click()} />
      <textarea rows="1" dir="auto" aria-label="Message" placeholder="Message the agent" value=${draft.text}
        readOnly=${isBusy} onInput=${(event) => edit(event.target.value)} onKeyDown=${submitOnEnter}
        onPaste=${(event) => takeFiles(event, event.clipboardData)} />
      ${interrupt && html`<${IconButton} class="" icon="stop" label="Interrupt" isNamed onClick=${interrupt} />`}
      <${IconButton} type="submit" class="primary" icon=${isBusy ? "spinner" : "send"} label="Send"
        disabled=${isEmpty || isBusy} />
    </form>
  `;
}
