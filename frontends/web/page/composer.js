// The form for a message and its images. The message goes to a session, or starts one.

import { useEffect, useRef, useState } from "preact/hooks";
import { at, explainName, post, randomId } from "./api.js";
import { linkTo } from "./format.js";
import { useAction, useKept } from "./hooks.js";
import { logOf } from "./log.js";
import { Bar, Icon, IconButton, Problem, html } from "./ui.js";

const MOST_IMAGES = 20;
const MOST_IMAGE_BYTES = 11 * 2 ** 20; // In base64, this is just under the limit on a request.

/** A phone's keyboard has no Shift+Enter, so there Enter stays a new line. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export function Start() {
  const [name, setName] = useState("");
  const logFor = (text, id) => logOf(name.trim() || `${slug(text)}-${id.slice(0, 6)}`);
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

const slug = (text) =>
  (text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["session"]).slice(0, 4).join("-").slice(0, 32).toWellFormed();

/** Sends to the session of `log`. Without `log`, it starts the session that `logFor` picks for the message. */
export function Composer({ log, logFor = () => log, sent, interrupt }) {
  // A draft keeps its id until it is edited, so sending it again after a lost reply delivers it once.
  const [draft, setDraft] = useKept(`draft ${log?.session ?? ""}`, { text: "", id: randomId() });
  const [images, setImages] = useState([]);
  const action = useAction(),
    picker = useRef();
  const isBusy = action.state === "busy",
    isEmpty = !draft.text.trim() && !images.length;
  function edit(text, attached = images) {
    setDraft({ text, id: randomId() });
    setImages(attached);
  }
  useEffect(() => {
    if (!log?.returned) return;
    edit([log.returned.text, draft.text].filter(Boolean).join("\n"), [...log.returned.images, ...images]);
    log.returned = null;
  }, [log?.returned]);

  const attach = (files) =>
    action.run(async () => {
      const all = [...images, ...files],
        other = all.find((file) => !file.type.startsWith("image/"));
      if (other) throw Error(`${other.name} is not an image.`);
      if (all.length > MOST_IMAGES) throw Error(`A message may have ${MOST_IMAGES} images at most.`);
      if (all.reduce((sum, file) => sum + file.size, 0) > MOST_IMAGE_BYTES)
        throw Error("A message's images may have 11 MB in all.");
      edit(draft.text, all);
    });
  function takeFiles(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    attach([...files]);
  }
  function takePicked({ target }) {
    attach([...target.files]);
    target.value = "";
  }
  function submit(event) {
    event.preventDefault();
    if (isEmpty || isBusy) return;
    const { id, text } = draft,
      target = logFor(text, id);
    action.run(async () => {
      const parts = [...(text.trim() ? [{ type: "text", text }] : []), ...(await Promise.all(images.map(asPart)))];
      const input = { id, type: "external-input", payload: images.length ? parts : text },
        path = at(target.session, "inputs");
      await (log ? post(path, input) : post(`${path}?new=true`, input).catch(explainName));
      edit("", []);
      target.expect(id, { text, images });
      sent(target);
    });
  }

  return html`
    <${Problem} error=${action.error} />
    <form class="composer" onSubmit=${submit} onDragOver=${(event) => event.preventDefault()}
      onDrop=${(event) => takeFiles(event, event.dataTransfer)}>
      ${images.length > 0 && html`
        <div class="attached">
          ${images.map((file, index) => html`
            <button type="button" aria-label="Remove ${file.name}"
              onClick=${() => edit(draft.text, images.toSpliced(index, 1))}>
              <${Icon} name="image" /><span>${file.name}</span><${Icon} name="cross" />
            </button>
          `)}
        </div>
      `}
      <input type="file" accept="image/*" multiple hidden ref=${picker} onChange=${takePicked} />
      <${IconButton} icon="image" label="Attach an image" onClick=${() => picker.current.click()} />
      <textarea rows="1" dir="auto" aria-label="Message" placeholder="Message the agent" value=${draft.text}
        readOnly=${isBusy} onInput=${(event) => edit(event.target.value)} onKeyDown=${submitOnEnter}
        onPaste=${(event) => takeFiles(event, event.clipboardData)} />
      ${interrupt && html`<${IconButton} class="" icon="stop" label="Interrupt" isNamed onClick=${interrupt} />`}
      <${IconButton} type="submit" class="primary" icon=${isBusy ? "spinner" : "send"} label="Send"
        disabled=${isEmpty || isBusy} />
    </form>
  `;
}

const asPart = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image", name: file.name.slice(-200), data: reader.result.split(",")[1] });
    reader.onerror = () => reject(Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
