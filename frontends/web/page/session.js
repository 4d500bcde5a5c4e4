// One session: its bar, the conversation, its held calls and questions, and the timeline beside them.

import { useCallback, useContext, useEffect, useRef, useState } from "preact/hooks";
import { at, control, get } from "./api.js";
import { Composer, Outbox } from "./composer.js";
import { Conversation, Earlier } from "./conversation.js";
import { settle, useOutbox } from "./drafts.js";
import { Fork } from "./fork.js";
import { cost, count, gist, linkTo, nameOf } from "./format.js";
import { useAction, useLog, usePoll } from "./hooks.js";
import { logOf } from "./log.js";
import { Requests, requestsOf } from "./requests.js";
import { useEnd } from "./scroll.js";
import { Request } from "./sent.js";
import { Timeline } from "./timeline.js";
import { Access, Bar, Empty, Icon, IconButton, Notice, Problem, ShowRequest, State, html, useMay } from "./ui.js";

/** Only the latest entries are drawn, which is what keeps a long session quick. */
const ENTRIES = 60;
const hasRoomForBoth = () => matchMedia("(min-width: 1200px)").matches;

export function Session({ session, setTitled }) {
  const [log] = useState(() => logOf(session));
  useLog(log);
  const { value: status, error } = usePoll(() => get(at(session)), log.seq ? 15_000 : 2000, log.seq);
  useEffect(() => setTitled({ session, title: status?.title }), [status?.title]);
  const [showsTimeline, setTimeline] = useState(hasRoomForBoth);
  const [forking, setForking] = useState(null);
  const [request, setRequest] = useState(null);
  const openRequest = useCallback((owner, turn) => setRequest({ session: owner, turn }), []);
  const showRequest = useContext(Access).grants.includes("requests") && openRequest;
  const action = useAction(),
    may = useMay(),
    scroll = useEnd(),
    outbox = useOutbox(session);
  useEffect(() => settle(log), [log.seq, outbox]);

  // Nothing is drawn while the log is first read, since each part of it would be drawn and dropped again.
  const view = useRef({ isLoaded: false, from: 0 }).current;
  const isAbsent = error?.status === 404 && !log.seq;
  view.isLoaded ||= isAbsent || log.seq >= status?.seq;
  // The first entry stays where it is while the person reads further up.
  if (scroll.isAtEnd || view.from >= log.entries.length) view.from = Math.max(log.entries.length - ENTRIES, 0);

  const problem = log.problem ?? (error?.status === 404 ? null : error);
  const isOwn = !status?.parent,
    isBusy = status?.state === "running";
  const waitingFor = log.seq ? log.live.waiting_for : !error && status?.waiting_for;
  const send = (name) => action.run(() => control(session, { action: name }));
  const fork = may("fork") && isOwn && setForking;
  const offersContinue = log.canContinue && !isBusy && isOwn && may("continue");
  // The error is that of Interrupt or Continue, and goes with its button.
  useEffect(() => void action.clearError(), [isBusy, offersContinue]);
  function showStart() {
    if (!hasRoomForBoth()) setTimeline(false);
    view.from = 0;
    scroll.toStart();
  }
  function showEarlier() {
    view.from = Math.max(view.from - 2 * ENTRIES, 0);
    scroll.keepPlace();
  }
  function reveal(id, entry) {
    if (!hasRoomForBoth()) setTimeline(false);
    view.from = Math.min(view.from, log.entries.indexOf(entry));
    scroll.focus(`[data-call="${CSS.escape(id)}"] .head`);
  }

  return html`
    <${Bar} title=${html`<${Title} session=${session} title=${status?.title} />`}
      about=${status && html`<${Facts} status=${status} />`}>
      ${log.entries.length > ENTRIES && html`<${IconButton} icon="top" label="Start" isNamed onClick=${showStart} />`}
      <${IconButton} icon="timeline" label="Timeline" isNamed aria-pressed=${showsTimeline}
        onClick=${() => setTimeline(!showsTimeline)} />
      ${showRequest && log.turns.length > 0 && html`
        <${IconButton} icon="request" label="Request" isNamed
          onClick=${() => showRequest(session, log.turns.at(-1).number)} />
      `}
      ${fork && log.seq > 0 && html`
        <${IconButton} icon="fork" label="Fork" isNamed onClick=${() => fork({ seq: log.seq })} />
      `}
      ${/^https?:/.test(status?.temporal_ui) && html`
        <a class="button quiet" aria-label="Temporal UI" href=${status.temporal_ui} target="_blank" rel="noreferrer">
          <${Icon} name="out" /><span class="wide">Temporal</span>
        </a>
      `}
    <//>
    <${Problem} error=${problem}>${problem?.status === 0 || problem?.status >= 500 ? "Reconnecting…" : ""}<//>
    <div class="panes ${showsTimeline ? "has-timeline" : ""}">
      <div class="talk">
        <div class="scroller" tabindex="0" role="region" aria-label="Conversation" ...${scroll.box}>
          <div class="column">
            ${!view.isLoaded && !problem && html`<p class="thinking"><${Icon} name="spinner" />Loading</p>`}
            ${isAbsent && !outbox.length && !problem && html`
              <${Empty} icon="plus" title="No session has this name">${may() && html`<p>A message starts it.</p>`}<//>
            `}
            ${view.isLoaded && html`
              <${Earlier} left=${view.from} show=${showEarlier} />
              <${ShowRequest.Provider} value=${showRequest}>
                <${Conversation} log=${log} from=${view.from} fork=${fork}
                  cards=${status && isOwn && html`<${Requests} session=${session} status=${status} />`} />
              <//>
              <${StillRunning} calls=${log.entries.slice(0, view.from).filter(isRunning)} log=${log} reveal=${reveal} />
              <${Outbox} session=${session} fates=${log.fates} />
              ${offersContinue && html`<button class="earlier" onClick=${() => send("continue")}>Continue</button>`}
            `}
            ${waitingFor && html`<${Notice}>Waiting for ${waitingFor}<//>`}
            ${log.live.notice && html`<${Notice}>${log.live.notice}<//>`}
          </div>
        </div>
        <div class="dock">
          ${!scroll.isAtEnd && html`
            <button class="latest" onClick=${scroll.toEnd}><${Icon} name="down" />Latest</button>
          `}
          <${Problem} error=${action.error} />
          ${!isOwn && html`
            <p class="small">This is a subagent. Reply in <a href=${linkTo(status.parent)}>its parent</a>.</p>
          `}
          ${isOwn && may() && html`
            <${Composer} session=${session} onSend=${scroll.toEnd} interrupt=${isBusy && (() => send("interrupt"))} />
          `}
        </div>
      </div>
      ${showsTimeline && html`<${Timeline} log=${log} from=${view.isLoaded ? view.from : Infinity} reveal=${reveal} />`}
    </div>
    ${request && html`<${Request} ...${request} show=${(turn) => setRequest(turn && { ...request, turn })} />`}
    ${forking && html`
      <${Fork} session=${session} ...${forking} isAtEnd=${forking.seq === log.seq} onRewound=${scroll.toEnd}
        close=${() => setForking(null)} />
    `}
  `;
}

const isRunning = (entry) => entry.kind === "call" && (!entry.result || entry.isInBackground);

/** Without these, a session would be at work with nothing on the page to show why. */
const StillRunning = ({ calls, log, reveal }) =>
  calls.map((call) => html`
    <button class="quiet still-running" onClick=${() => reveal(`${log.session} ${call.id}`, call)}>
      <${Icon} name="clock" /><span>An earlier call has not ended: ${nameOf(call)} ${gist(call)}</span>
    </button>
  `);

const Title = ({ session, title }) => html`
  <span class="session-title">
    <bdi title=${title}>${title || session}</bdi>
    ${title && html`<bdi class="small" title=${session}>${session}</bdi>`}
  </span>
`;

function Facts({ status }) {
  const { usage } = status;
  return html`
    <span role="status">
      <${State} state=${status.state} isHeld=${requestsOf(status).length > 0} failure=${status.failure} />
    </span>
    <span title="${count(usage.input_tokens, "token")} in, ${count(usage.output_tokens, "token")} out">
      ${cost(usage.cost)}
    </span>
    <span class="wide">${count(usage.turns, "turn")}</span>
    ${status.model && html`<span class="wide">${status.model}</span>`}
  `;
}
