// The cards that ask a person for an approval or an answer, for a session and its subagents.

import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { Arguments } from "./call.js";
import { submitOnEnter } from "./composer.js";
import { inWords, useDecision, useDraft } from "./decisions.js";
import { Diff } from "./diff.js";
import { Fields, changesIn } from "./fields.js";
import { useCardFocus } from "./focus.js";
import { ago, linkTo, moment, visible } from "./format.js";
import { DecidingButton, SETTLING_MS } from "./guard.js";
import { usePoll } from "./hooks.js";
import { Log } from "./log.js";
import { Markdown } from "./markdown.js";
import { read } from "./stream.js";
import { Icon, Notice, Problem, html, useMay } from "./ui.js";

const DIFF_MS = 10_000;
const NO_DIFF_YET = "[No diff: no worker has given one yet]";
const UNSANDBOXED =
  "This would run outside the sandbox, with full access to the files, keys and network of the user who runs Dawam.";

/** The host makes the diff of an Edit or Write a moment after the call is held. */
export const awaitsDiff = (call) => call.diff?.state === "pending";

export const requestsOf = (status) =>
  [...status.pending_approvals, ...status.running_calls.filter((call) => call.waits_for === "question")].sort(
    (one, other) => one.started - other.started,
  );

/** `lead` takes a call and the one before it, and gives what its card shows first. */
export const Requests = ({ session, status, isInInbox, lead }) =>
  requestsOf(status).map((call, index, all) => {
    const Card = call.waits_for === "question" ? Question : Approval;
    return html`
      <${Card} key=${call.call_id} ...${{ session, call, isInInbox }} seq=${status.seq}>
        ${lead?.(call, all[index - 1])}
      <//>
    `;
  });

const Heading = ({ icon, call, children }) => html`
  <header>
    <${Icon} name=${icon} />
    <h2>${children}</h2>
    <span class="facts">
      ${call.session && html`<a href=${linkTo(call.session)}>From a subagent</a>`}
      <time title=${moment(call.started)}>${ago(call.started)}</time>
    </span>
  </header>
`;

const isLocked = (decision) => decision.isPending || decision.state === "taken" || Boolean(decision.outcome);

const Progress = ({ decision }) =>
  decision.isPending && decision.state !== "sending" && html`<p class="small" role="status">${inWords(decision)}</p>`;

function Question(request) {
  const { call, children } = request;
  const [{ text }, edit] = useDraft(request, { text: "" });
  const decision = useDecision(request, text !== ""),
    focus = useCardFocus(isLocked(decision)),
    may = useMay();
  function submit(event) {
    event.preventDefault();
    if (text.trim()) decision.send({ action: "result", call_id: call.call_id, text });
    else decision.set({ error: Error("Write an answer first.") });
  }
  function onInput(event) {
    edit({ text: event.target.value });
    if (!decision.state) decision.set({ error: null });
  }
  return html`
    <form class="request is-question" aria-label="Question" onSubmit=${submit} ...${focus}>
      ${children}
      <${Heading} icon="question" call=${call}>A question for you<//>
      <${Markdown} text=${call.detail ?? ""} spellsOut />
      <${Problem} error=${!decision.outcome && decision.error} />
      ${may() && html`
        <fieldset class="choices" disabled=${isLocked(decision)}>
          <textarea rows="1" dir="auto" aria-label="Your answer" placeholder="Your answer" value=${text}
            onInput=${onInput} onKeyDown=${submitOnEnter} />
          <button class="primary">Answer</button>
        </fieldset>
      `}
      <${Progress} decision=${decision} />
    </form>
  `;
}

function Approval(request) {
  const { session, call, children } = request;
  const [{ mode, reason, edits }, edit] = useDraft(request, { mode: "read", reason: "", edits: [] });
  const [whole, setWhole] = useState(null);
  const decision = useDecision(request, mode !== "read"),
    focus = useCardFocus(isLocked(decision)),
    may = useMay(),
    given = call.arguments ?? whole;

  // If no worker gives the diff in time, the arguments are shown instead.
  const [isDiffLate, setDiffLate] = useState(false);
  useEffect(() => {
    const timer = awaitsDiff(call) && setTimeout(() => setDiffLate(true), DIFF_MS);
    return () => clearTimeout(timer);
  }, [awaitsDiff(call)]);
  const isTooSoon = awaitsDiff(call) && !isDiffLate;
  const diffSaysAll = call.diff?.state === "whole" && call.diff.text.includes("\n@@");
  const showsArguments = !isTooSoon && !diffSaysAll;

  // A card that has only just been drawn cannot have been read. `guard.js` handles a card that moves.
  const [isSettled, setSettled] = useState(false);
  useLayoutEffect(() => {
    setSettled(false);
    const timer = setTimeout(() => setSettled(true), SETTLING_MS);
    return () => clearTimeout(timer);
  }, [isTooSoon, Boolean(given), call.diff?.text, call.unsandboxed, call.always?.join()]);

  function submit(event) {
    event.preventDefault();
    const control = { action: mode === "deny" ? "deny" : "approve", call_id: call.call_id };
    if (mode !== "read" && reason.trim()) control.reason = reason;
    if (event.submitter?.name === "always") control.always = true;
    try {
      decision.send({ ...control, ...(mode === "change" && changesIn(given, edits)) });
    } catch (error) {
      decision.set({ error });
    }
  }
  /** The focus goes to the form's first field, or back to the button that opened the form. */
  function turnTo(next, { currentTarget: { form } }) {
    edit({ mode: next });
    if (!decision.outcome) decision.set({ state: null, error: null });
    requestAnimationFrame(() => form.querySelector(next === "read" ? `[name=${mode}]` : "textarea, input")?.focus());
  }
  const isReady = isSettled && (diffSaysAll || (showsArguments && given));
  const mayApprove = may("approve") && (!call.unsandboxed || may("unsandboxed"));
  const canChange = Object.keys(call.arguments ?? {}).length > 0;
  const button = (label, next, kind) => html`
    <button key=${label} type="button" name=${next} class=${kind} onClick=${(event) => turnTo(next, event)}>
      ${label}
    </button>
  `;
  const approve = (label) => html`
    <${DecidingButton} key=${label} class="primary" disabled=${!isReady}><${Icon} name="check" />${label}<//>
  `;

  return html`
    <form class="request" aria-label="Approval of ${call.tool}" onSubmit=${submit} ...${focus}>
      ${children}
      <${Heading} icon="held" call=${call}>Approve <code>${visible(call.tool)}</code>?<//>
      ${call.detail && html`<${Notice}>Held because: ${visible(call.detail)}<//>`}
      ${showsArguments && !given && html`
        <${FromLog} session=${call.session ?? session} call=${call} found=${setWhole} />
      `}
      ${mode === "change" && given && html`
        <${Fields} given=${given} edits=${edits} setEdits=${(next) => edit({ edits: next })}
          disabled=${isLocked(decision)} />
      `}
      ${mode !== "change" && showsArguments && given && html`<${Arguments} given=${given} />`}
      ${mode !== "change" && call.diff && html`<${Change} diff=${call.diff} isTooSoon=${isTooSoon} />`}
      ${call.unsandboxed && html`<${Notice} tone="error">${UNSANDBOXED}<//>`}
      ${mode !== "read" && html`
        <input aria-label="Reason" placeholder="Tell the agent why (optional)" autocomplete="off" value=${reason}
          disabled=${isLocked(decision)} onInput=${(event) => edit({ reason: event.target.value })} />
      `}
      <${Problem} error=${!decision.outcome && decision.error} />
      <fieldset class="choices" disabled=${isLocked(decision)}>
        ${mode === "read" && mayApprove && approve("Approve")}
        ${mode === "read" && mayApprove && canChange && button("Change…", "change")}
        ${mode === "read" && may("deny") && button("Deny…", "deny")}
        ${mode === "read" && mayApprove && may("allow") && call.always && html`
          <${DecidingButton} key="always" name="always" class="quiet always" disabled=${!isReady}>
            Always allow <code>${visible(call.always.join(", "))}</code>
          <//>
        `}
        ${mode === "change" && approve("Approve with changes")}
        ${mode === "deny" && html`<${DecidingButton} key="deny" class="danger">Deny<//>`}
        ${mode !== "read" && button("Back", "read", "quiet")}
        ${!mayApprove && mode === "read" && html`<p class="small">This waits for someone who may approve it.</p>`}
      </fieldset>
      <${Progress} decision=${decision} />
    </form>
  `;
}

/** The whole diff under its file's name, or else why there is none. */
function Change({ diff: { state, truncated, text }, isTooSoon }) {
  if (isTooSoon) return html`<p class="small">Loading its diff…</p>`;
  if (state !== "whole" && !truncated) return html`<p class="small">${visible(text || NO_DIFF_YET)}</p>`;
  const [before, after, ...lines] = text.split("\n");
  return html`
    <figure>
      <figcaption><code>${visible(after.slice(4))}</code>${before === "--- /dev/null" && " (new file)"}</figcaption>
      <${Diff} lines=${lines} most=${Infinity} />
    </figure>
  `;
}

/** A status leaves out arguments that are very long. */
function FromLog({ session, call, found }) {
  const { error } = usePoll(async () => {
    const log = new Log(session);
    await read(log, false, AbortSignal.timeout(60_000));
    found(log.calls.get(call.call_id.split("/").at(-1)).arguments);
  }, 60_000);
  return error ? html`<${Problem} error=${error} />` : html`<p class="small">Loading its arguments…</p>`;
}
