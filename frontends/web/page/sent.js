// The dialog that shows what the model was sent in one turn. It needs the grant `requests`.

import { useContext, useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { at, get } from "./api.js";
import { count, visible } from "./format.js";
import { Icon, IconButton, Notice, Problem, ShowRequest, html } from "./ui.js";

const OPEN_MESSAGES = 4;

export function Request({ session, turn, show }) {
  const dialog = useRef();
  const [{ request, error }, setFound] = useState({});
  useLayoutEffect(() => dialog.current.showModal(), []);
  useEffect(() => {
    let isWanted = true;
    get(at(session, "requests", turn))
      .then((found) => ({ request: found }), (refusal) => ({ error: refusal }))
      .then((found) => isWanted && setFound((earlier) => ({ request: earlier.request, ...found })));
    return () => (isWanted = false);
  }, [session, turn]);
  const isLoaded = request?.turn === turn;
  return html`
    <dialog ref=${dialog} class="sent" onClose=${() => show(null)} aria-labelledby="sent-title">
      <header>
        <h2 id="sent-title">Request of turn ${turn}</h2>
        <${IconButton} icon="back" label="Previous turn" disabled=${turn <= 1} onClick=${() => show(turn - 1)} />
        <${IconButton} icon="chevron" label="Next turn" disabled=${turn >= request?.turns}
          onClick=${() => show(turn + 1)} />
        <${IconButton} icon="cross" label="Close" autofocus onClick=${() => dialog.current.close()} />
      </header>
      <div class="parts" tabindex="0" role="region" aria-label="Request">
        <${Problem} error=${error} />
        ${!isLoaded && !error && html`<p class="thinking"><${Icon} name="spinner" />Loading</p>`}
        ${isLoaded && html`<${Parts} key=${turn} request=${request} />`}
      </div>
    </dialog>
  `;
}

/** Opens the dialog at the turn that made a reply or a call. */
export function RequestButton({ session, turn, ...rest }) {
  const show = useContext(ShowRequest);
  return show && turn && html`
    <${IconButton} icon="request" label="Request of turn ${turn}" onClick=${() => show(session, turn)} ...${rest} />
  `;
}

function Parts({ request: { model, effort, usage, notes, system, tools, messages } }) {
  return html`
    <p class="facts">
      <span>${model}</span>
      ${effort && html`<span>${effort} effort</span>`}
      ${usage && html`
        <span>${count(usage.input_tokens, "token")}</span>
        <span>${(usage.cache_read_tokens ?? 0).toLocaleString()} from the cache</span>
      `}
    </p>
    ${notes.map((note) => html`<${Notice}>${visible(note)}<//>`)}
    <${Part} title="System prompt" text=${system} isOpen />
    ${tools.map(({ name, description, parameters }) => html`
      <${Part} title="Tool ${name}" text=${`${description}\n${JSON.stringify(parameters, null, 2)}`} />
    `)}
    ${messages.map((message, index) => html`
      <${Part} title="${index + 1}. ${roleOf(message)}" text=${textOf(message)}
        isOpen=${index >= messages.length - OPEN_MESSAGES} />
    `)}
  `;
}

const Part = ({ title, text, isOpen }) => html`
  <details open=${isOpen}>
    <summary><strong>${title}</strong> <span class="small">${text.slice(0, 200)}</span></summary>
    <pre>${visible(text)}</pre>
  </details>
`;

function roleOf({ role, call_id, is_error }) {
  if (role !== "tool") return role === "user" ? "User" : "Assistant";
  return `${is_error ? "Error from" : "Result of"} ${call_id}`;
}

const textOf = ({ text, calls, attachments }) =>
  [text, ...calls.map((call) => `${call.id} ${call.name} ${call.arguments}`), ...attachments.map((name) => `[${name}]`)]
    .filter(Boolean)
    .join("\n");
