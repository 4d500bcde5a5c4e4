// One tool call: a line with its state, a preview of its output or diff, and all of it when expanded.

import { useEffect, useMemo, useState } from "preact/hooks";
import { at, request } from "./api.js";
import { Diff, withEndBlanks } from "./diff.js";
import { Files } from "./files.js";
import { asText, count, duration, gist, nameOf, visible } from "./format.js";
import { useNow } from "./hooks.js";
import { RequestButton } from "./sent.js";
import { Icon, html } from "./ui.js";

const GLIMPSED_LINES = 3;
const GLIMPSED_DIFF_LINES = 16;

/** The icon of each state, and the words to show beside the icon. */
const STATES = {
  running: ["spinner"],
  agent: ["spinner"],
  held: ["held", "Awaits approval"],
  question: ["question", "Awaits an answer"],
  waiting: ["clock", "Waiting"],
  done: ["check"],
  failed: ["cross", "Failed"],
  lost: ["alert", "Outcome unknown"],
  denied: ["cross", "Denied"],
  cancelled: ["stop", "Cancelled"],
};

/** `children` is the conversation of the call's subagent. */
export function Call({ call, log, children }) {
  const { result, decision, spans } = call;
  // A subagent that was shown while it worked stays expanded when it ends.
  const [wasRunning] = useState(!result);
  const [chosen, choose] = useState(null);
  const isOpen = chosen ?? Boolean(children && wasRunning);
  const [icon, words] = call.isInBackground ? ["spinner", "In the background"] : STATES[call.state];
  const now = useNow(!result && !words);
  const latest = (!result || call.isInBackground) && log.live.output?.[call.id];
  const output = [latest || result?.text, call.exit?.text];
  const lines = useMemo(() => output.filter(Boolean).join("\n").trimEnd().split(/\r?\n/), output);
  // An open subagent's conversation ends with its answer, which is this call's result.
  const hasOutput = lines.some(Boolean) && !(isOpen && children && !result?.is_error);
  return html`
    <div class="call is-${call.state} ${children ? "has-agent" : ""}" data-call="${log.session} ${call.id}">
      <button class="head" aria-expanded=${isOpen} onClick=${() => choose(!isOpen)}>
        <${Icon} name=${icon} />
        <strong>${nameOf(call)}</strong>
        <span class="gist">${gist(call)}</span>
        <span class="took">${words ?? (spans.length > 0 && duration((result?.at ?? now) - spans.at(-1).start))}</span>
        <${Icon} name="chevron" />
      </button>
      ${decision && html`<p class="decision">${visible(decisionInWords(call))}</p>`}
      ${isOpen && children}
      ${isOpen && !children && html`<${Arguments} given=${call.arguments} />`}
      ${hasOutput && html`<${Output} call=${call} lines=${lines} isWhole=${isOpen} isLive=${Boolean(latest)} />`}
      ${isOpen && html`<${RequestButton} class="quiet small origin" session=${log.session} turn=${call.turn} isNamed />`}
      <${Images} session=${log.session} seq=${result?.seq} images=${result?.images} />
      ${!call.hasFilesInAnswer && html`<${Files} session=${log.session} seq=${result?.seq} files=${result?.files} />`}
    </div>
  `;
}

function decisionInWords({ decision: { action, by, reason }, arguments: now, original = now }) {
  const changed = Object.keys(now).filter((name) => JSON.stringify(now[name]) !== JSON.stringify(original[name]));
  const removed = Object.keys(original).filter((name) => !Object.hasOwn(now, name));
  const words = [
    action === "deny" ? "Denied" : "Approved",
    by && `by ${by}`,
    changed.length > 0 && `with a change to ${changed.join(", ")}`,
    removed.length > 0 && `${changed.length ? "and " : ""}without ${removed.join(", ")}`,
  ];
  return words.filter(Boolean).join(" ") + (reason ? `: ${reason}` : "");
}

/** With `isLive`, the command still runs, and `lines` are only the last few that it has printed. */
function Output({ call, lines, isWhole, isLive }) {
  // A diff is not terminal output: an escape or a carriage return in it is part of the file.
  const rows = ["Edit", "Write"].includes(call.tool) && call.state === "done" ? call.result.text.split("\n") : [];
  const hunk = rows.findIndex((row) => row.startsWith("@@"));
  if (hunk >= 0) return html`<${Diff} lines=${rows.slice(hunk)} most=${isWhole ? Infinity : GLIMPSED_DIFF_LINES} />`;
  if (isWhole) {
    return html`
      ${isLive && html`<p class="partial">While it runs, only its latest lines are shown.</p>`}
      <pre class="output" tabindex="0">${lines.join("\n")}</pre>
    `;
  }
  const isPlain = call.state === "done" && ["Read", "SkillUse", "Agent"].includes(call.tool);
  if (isPlain || ["denied", "cancelled"].includes(call.state)) return null;
  const printed = lines.filter(Boolean),
    left = printed.length - GLIMPSED_LINES;
  const glimpse = printed.slice(-GLIMPSED_LINES).map((line) => line.slice(0, 300));
  if (left > 0) glimpse.unshift(`… ${isLive ? "earlier lines" : count(left, "earlier line")}`);
  return html`<pre class="output glimpse">${glimpse.map((line) => html`<div>${line}</div>`)}</pre>`;
}

/** Shows every argument, with nothing cut. */
export const Arguments = ({ given }) => html`
  <dl class="arguments">
    ${Object.entries(given).map(([name, value]) => html`
      <div>
        <dt>${visible(name)}</dt>
        <dd>${withEndBlanks(asText(value))}</dd>
      </div>
    `)}
  </dl>
`;

export const Images = ({ session, seq, images }) =>
  images &&
  html`
    <div class="images">
      ${images.map(({ name }, index) => html`<${Image} path=${at(session, "images", seq, index)} name=${name} />`)}
    </div>
  `;

/** An img element cannot send the token, so the bytes are fetched. */
function Image({ path, name }) {
  const [url, setUrl] = useState(null);
  const [isLarge, setLarge] = useState(false);
  useEffect(() => {
    const made = request(path).then(async (response) => URL.createObjectURL(await response.blob()));
    made.then(setUrl, () => setUrl(null));
    return () => made.then(URL.revokeObjectURL, () => {});
  }, [path]);
  if (!url) return html`<span class="small">${name}</span>`;
  return html`
    <button aria-pressed=${isLarge} title=${name} onClick=${() => setLarge(!isLarge)}>
      <img src=${url} alt=${name} />
    </button>
  `;
}
