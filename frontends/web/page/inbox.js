// Every held call and question, of all sessions, with what was said before each.

import { useLayoutEffect, useState } from "preact/hooks";
import { at, get } from "./api.js";
import { asText, count, labelsOf, linkTo, visible } from "./format.js";
import { useKept, usePoll } from "./hooks.js";
import { Log } from "./log.js";
import { Markdown } from "./markdown.js";
import { Requests, awaitsDiff } from "./requests.js";
import { read } from "./stream.js";
import { Bar, Empty, Icon, Labels, Problem, html } from "./ui.js";

/** Each session that is drawn has its status and its log read. */
const SESSIONS_AT_ONCE = 20;

/** The session that the person went to look at. The inbox holds it in view as cards load, until they move on. */
let visited = null;
const moveOn = () => (visited = null);

export function Inbox({ roots, error, hasMore }) {
  const [most, setMost] = useKept("inbox length", SESSIONS_AT_ONCE);
  // Oldest first, so that a new one does not move what is being read.
  const ordered = roots?.toSorted((one, other) => one.held[0].started - other.held[0].started) ?? [];
  const about =
    ordered.length > 0 && `${count(ordered.length, "session")} ${ordered.length > 1 ? "wait" : "waits"} for a person`;
  return html`
    <${Bar} title="Inbox" about=${about} />
    <div class="scroller" onPointerDown=${moveOn} onWheel=${moveOn} onKeyDown=${moveOn}>
      <div class="column">
        <${Problem} error=${error}>Trying again…<//>
        ${roots?.length === 0 && html`
          <${Empty} icon="check" title="Nothing needs you">
            <p>When an agent wants an approval or has a question, it shows up here.</p>
          <//>
        `}
        ${ordered.slice(0, most).map((summary) => html`<${Group} key=${summary.session} summary=${summary} />`)}
        ${ordered.length > most && html`
          <button onClick=${() => setMost(most + SESSIONS_AT_ONCE)}>Show more (${ordered.length - most} left)</button>
        `}
        ${hasMore && html`<p class="notice">More will be listed once these are answered.</p>`}
      </div>
    </div>
  `;
}

/** Loads the status, since a summary has only previews of calls, and a person must see all that they approve. */
function Group({ summary }) {
  const { session, title, updated } = summary;
  const [log] = useState(() => new Log(session));
  async function load() {
    const status = await get(at(session));
    // The calls can still be decided if the log cannot be read.
    if (log.seq < status.seq) await read(log, false, AbortSignal.timeout(15_000)).catch(() => {});
    return { status, isLogMissing: log.seq < status.seq };
  }
  // A diff's arrival does not change the summary.
  const gap = (found) => (found?.isLogMissing || found?.status.pending_approvals.some(awaitsDiff) ? 1000 : 60_000);
  const { value: { status, isLogMissing } = {}, error } = usePoll(load, gap, updated);

  useLayoutEffect(() => {
    if (visited) document.querySelector(".group.is-visited")?.scrollIntoView();
  }, [Boolean(status)]);

  /** Calls that follow the same words show them once. */
  function lead(call, previous) {
    const said = saidBefore(log, call);
    if (!said.length) return isLogMissing && html`<p class="small">The conversation cannot be read just now.</p>`;
    const isRepeat = previous && JSON.stringify(said) === JSON.stringify(saidBefore(log, previous));
    return !isRepeat && html`<${Said} said=${said} />`;
  }
  return html`
    <section class="group ${visited === session ? "is-visited" : ""}">
      <header>
        <h2>
          <a href=${linkTo(session)} onClick=${() => (visited = session)}>
            <bdi>${title ?? visible(session)}</bdi><${Icon} name="chevron" />
          </a>
        </h2>
        <${Labels} labels=${[...(title ? [visible(session)] : []), ...labelsOf(summary)]} />
      </header>
      <${Problem} error=${error?.status !== 0 && error} />
      ${status && html`<${Requests} session=${session} status=${status} lead=${lead} isInInbox />`}
    </section>
  `;
}

/**
 * The user's latest messages before a call, and the agent's last words after them. The agent's words just before them
 * come too, since a message may be only "Yes, please".
 */
function saidBefore(log, { call_id: path, session: subagent }) {
  const call = log.calls.get(path.split("/")[0]);
  const earlier = call ? log.entries.slice(0, log.entries.indexOf(call)) : [];
  const messages = earlier.filter(({ kind }) => kind === "input" || kind === "reply");
  const end = messages.findLastIndex(({ kind }) => kind === "input") + 1;
  const start = messages.slice(0, end).findLastIndex(({ kind }) => kind === "reply");
  const said = [...messages.slice(Math.max(start, 0), end), ...messages.slice(end).slice(-1)];
  const task = subagent && call?.arguments.task;
  return [
    ...said.flatMap(({ kind, text, typed }) => [
      { who: kind === "input" ? "User" : "Agent", text: typed || text },
      ...(typed ? [{ who: "With attached text", text }] : []),
    ]),
    ...(task ? [{ who: "Subagent's task", text: asText(task) }] : []),
  ];
}

const Said = ({ said }) => html`
  <div class="said">
    ${said.map(
      ({ who, text }) => html`
        <span class="small">${who}</span>
        ${who === "Agent" ? html`<${Markdown} text=${text} spellsOut />` : html`<p dir="auto">${visible(text)}</p>`}
      `,
    )}
  </div>
`;
