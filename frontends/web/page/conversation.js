// A log as a conversation, with each subagent's inside the call that started it.

import { useMemo, useState } from "preact/hooks";
import { Call, Images } from "./call.js";
import { Files } from "./files.js";
import { count, duration, linkTo, moment } from "./format.js";
import { useLog, useNow } from "./hooks.js";
import { Markdown } from "./markdown.js";
import { RequestButton } from "./sent.js";
import { Icon, IconButton, Notice, Problem, html } from "./ui.js";

const NESTED_ENTRIES = 12;

/** Draws the entries from the index `from`. `fork`, if given, opens the dialog of fork.js with these properties. */
export function Conversation({ log, from, fork, cards }) {
  const row = (entry) => html`<${Entry} key=${entry.key} ...${{ entry, log, fork }} />`;
  // Live text comes many times a second, and changes none of these.
  const rows = useMemo(() => log.entries.slice(from).map(row), [log.seq, log.live, from, fork]);
  const isWriting = log.turn && log.draft && !log.turn.compacts;
  return html`
    ${isWriting ? [...rows, row({ kind: "reply", key: log.turn.replyKey, text: log.draft, isWriting: true })] : rows}
    ${log.turn && !isWriting && html`<${Thinking} turn=${log.turn} live=${log.live} />`}
    ${cards}
    ${[...log.waiting.values()].map((entry) => html`<${Input} key=${entry.key} ...${{ entry, log }} waits />`)}
  `;
}

function Entry({ entry, log, fork }) {
  switch (entry.kind) {
    case "input":
      return html`<${Input} entry=${entry} log=${log} />`;
    case "reply":
      return html`
        <div class="reply ${entry.through > entry.seq ? "is-answer" : ""}" aria-busy=${entry.isWriting}>
          <${Markdown} text=${entry.text} />
          ${entry.isCutOff && html`<p class="small cut-off">This reply was cut off.</p>`}
          <${RequestButton} class="quiet origin" session=${log.session} turn=${entry.turn} />
          ${fork && entry.through && html`
            <${IconButton} class="quiet fork" icon="fork" label="Fork from here"
              onClick=${() => fork({ seq: entry.through })} />
          `}
        </div>
      `;
    case "fork":
      return html`
        <${Notice} tone="plain">
          ${entry.text}
          ${fork && entry.setAside > 0 && html`
            <button class="quiet" onClick=${() => fork({ seq: entry.seq - 1, bringsBack: true })}>
              Bring back ${count(entry.setAside, "step")}…
            </button>
          `}
        <//>
      `;
    case "call":
      return html`<${Call} call=${entry} log=${log} children=${entry.child && html`<${Subagent} call=${entry} />`} />`;
    case "files":
      return html`<${Files} session=${log.session} files=${entry.files} />`;
    case "recovery": {
      const earlier = entry.texts.slice(0, -1).map((text) => html`<p>${text}</p>`);
      return html`
        <${Notice}>
          ${entry.texts.at(-1)}
          ${earlier.length > 0 && html`
            <details><summary>${count(earlier.length, "earlier attempt")}</summary>${earlier}</details>
          `}
        <//>
      `;
    }
    case "notice":
      return html`<${Notice} tone=${entry.tone}>${entry.text}<//>`;
  }
}

const Input = ({ entry, log, waits }) => html`
  <div class="input ${waits ? "is-waiting" : ""}">
    <${Images} session=${log.session} seq=${entry.holder} images=${entry.images} />
    <${Files} session=${log.session} seq=${entry.holder} files=${entry.files} />
    <p dir="auto" title=${moment(entry.at)}>${entry.typed || entry.text}</p>
    ${entry.typed && html`<details><summary class="small">With attached text</summary><p>${entry.text}</p></details>`}
    ${waits && html`<span class="small">Waiting for its turn</span>`}
    ${!waits && !entry.hasJoined && html`<span class="small">The agent did not see this</span>`}
  </div>
`;

/** Takes the turn as a property, since its timer may draw it once more after the log has ended that turn. */
function Thinking({ turn, live }) {
  const now = useNow(true);
  if (live.error) {
    const when = live.retry_at > now ? `in ${Math.ceil(live.retry_at - now)}s` : "now";
    return html`<${Notice}>Trying again ${when}. The last try failed: ${live.error}<//>`;
  }
  const doing = turn.compacts ? "Summarizing" : "Thinking";
  return html`<p class="thinking"><${Icon} name="spinner" />${doing} ${duration(now - turn.start)}</p>`;
}

function Subagent({ call: { child: log, result } }) {
  const [most, setMost] = useState(NESTED_ENTRIES);
  useLog(log, Boolean(result));
  const from = Math.max(log.entries.length - most, 0);
  return html`
    <section class="subagent" aria-label="Subagent">
      <${Problem} error=${log.problem?.status !== 0 && log.problem} />
      <${Earlier} left=${from} show=${() => setMost(most * 4)} />
      <${Conversation} log=${log} from=${from} />
      <a class="small" href=${linkTo(log.session)}>Open this subagent's session</a>
    </section>
  `;
}

export const Earlier = ({ left, show }) =>
  left > 0 &&
  html`
    <button class="earlier" onClick=${show}>Show earlier <span class="small">${count(left, "more step")}</span></button>
  `;
