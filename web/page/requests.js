// What a session and its subagents want of a person: approvals, and answers to questions.

import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { control, parse } from "./api.js";
import { Arguments, Diff } from "./call.js";
import { submitOnEnter } from "./composer.js";
import { ago, asText, linkTo, moment, visible } from "./format.js";
import { useAction, useKept, usePoll } from "./hooks.js";
import { Log } from "./log.js";
import { Markdown } from "./markdown.js";
import { read } from "./stream.js";
import { Icon, Notice, Problem, html, useMay } from "./ui.js";

const SETTLING_MS = 600;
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

export function Requests({ session, status, place = 0 }) {
  const calls = requestsOf(status);
  return calls.map((call, index) => {
    const Card = call.waits_for === "question" ? Question : Approval;
    return html`<${Card} key=${call.call_id} ...${{ session, call }} place="${place} ${index} ${calls.length}" />`;
  });
}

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

const Unread = ({ action }) =>
  action.value === false && html`<p class="small" role="status">Sent. It takes effect when a worker reads it.</p>`;

function Question({ session, call }) {
  const [text, setText] = useKept(`answer ${session} ${call.call_id}`, "");
  const action = useAction(),
    may = useMay();
  function submit(event) {
    event.preventDefault();
    action.run(() => control(session, { action: "result", call_id: call.call_id, text }));
  }
  return html`
    <form class="request is-question" aria-label="Question" onSubmit=${submit}>
      <${Heading} icon="question" call=${call}>A question for you<//>
      <${Markdown} text=${call.detail ?? ""} />
      <${Problem} error=${action.error} />
      ${may() && html`
        <fieldset class="choices" disabled=${action.state === "busy" || action.state === "done"}>
          <textarea rows="1" required aria-label="Your answer" placeholder="Your answer" value=${text}
            onInput=${(event) => setText(event.target.value)} onKeyDown=${submitOnEnter} />
          <button class="primary">Answer</button>
        </fieldset>
      `}
      <${Unread} action=${action} />
    </form>
  `;
}

function Approval({ session, call, place }) {
  const [mode, setMode] = useState("read");
  const [whole, setWhole] = useState(null);
  const action = useAction(),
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

  // A card that has just come, moved or changed may lie under a click that was meant for another.
  const [isSettled, setSettled] = useState(false);
  useLayoutEffect(() => {
    setSettled(false);
    const timer = setTimeout(() => setSettled(true), SETTLING_MS);
    return () => clearTimeout(timer);
  }, [place, isTooSoon, call.diff?.state]);

  function submit(event) {
    event.preventDefault();
    const form = new FormData(event.target);
    action.run(async () => {
      const decision = { action: mode === "deny" ? "deny" : "approve", call_id: call.call_id };
      if (form.get("reason")) decision.reason = form.get("reason");
      if (mode === "change") decision.arguments = changes(given, event.target);
      if (event.submitter?.name === "always") decision.always = true;
      return control(session, decision);
    });
  }
  function turnTo(next, { currentTarget: { form } }) {
    setMode(next);
    requestAnimationFrame(() => form.querySelector("textarea, input, button")?.focus());
  }
  const isReady = isSettled && (diffSaysAll || (showsArguments && given));
  const mayApprove = may("approve") && (!call.unsandboxed || may("unsandboxed"));
  const canChange = Object.keys(call.arguments ?? {}).length > 0;
  const button = (label, next, kind) =>
    html`<button key=${label} type="button" class=${kind} onClick=${(event) => turnTo(next, event)}>${label}</button>`;
  const approve = (label) =>
    html`<button key=${label} class="primary" disabled=${!isReady}><${Icon} name="check" />${label}</button>`;

  return html`
    <form class="request" aria-label="Approval of ${call.tool}" onSubmit=${submit}>
      <${Heading} icon="held" call=${call}>Approve <code>${call.tool}</code>?<//>
      ${showsArguments && !given && html`
        <${FromLog} session=${call.session ?? session} call=${call} found=${setWhole} />
      `}
      ${mode === "change" && html`<${Fields} given=${given} />`}
      ${mode !== "change" && showsArguments && given && html`<${Arguments} given=${given} />`}
      ${mode !== "change" && call.diff && html`<${Change} diff=${call.diff} isTooSoon=${isTooSoon} />`}
      ${call.unsandboxed && html`<${Notice} tone="error">${UNSANDBOXED}<//>`}
      ${mode !== "read" && html`
        <input name="reason" aria-label="Reason" placeholder="Tell the agent why (optional)" autocomplete="off" />
      `}
      <${Problem} error=${action.error} />
      <fieldset class="choices" disabled=${action.state === "busy" || action.state === "done"}>
        ${mode === "read" && mayApprove && approve("Approve")}
        ${mode === "read" && mayApprove && canChange && button("Change…", "change")}
        ${mode === "read" && may("deny") && button("Deny…", "deny")}
        ${mode === "read" && mayApprove && may("allow") && call.always && html`
          <button name="always" class="quiet always" disabled=${!isReady}>
            Always allow <code>${visible(call.always.join(", "))}</code>
          </button>
        `}
        ${mode === "change" && approve("Approve with changes")}
        ${mode === "deny" && html`<button class="danger">Deny</button>`}
        ${mode !== "read" && button("Back", "read", "quiet")}
        ${!mayApprove && mode === "read" && html`<p class="small">This waits for someone who may approve it.</p>`}
      </fieldset>
      <${Unread} action=${action} />
    </form>
  `;
}

/** The whole diff under its file's name, or else why there is none. */
function Change({ diff: { text }, isTooSoon }) {
  if (isTooSoon) return html`<p class="small">Loading its diff…</p>`;
  if (!text.startsWith("--- ")) return html`<p class="small">${visible(text || NO_DIFF_YET)}</p>`;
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

const Fields = ({ given }) => html`
  <div class="arguments">
    ${Object.entries(given).map(([name, value]) => html`
      <label>
        <span>${visible(name)}</span>
        <textarea rows="1" spellcheck=${false} data-name=${name} defaultValue=${asText(value)} />
      </label>
    `)}
  </div>
`;

/** Only what the person has changed. Text stays text, and any other value is read as JSON. */
function changes(given, form) {
  const edited = [...form.querySelectorAll("[data-name]")].filter(
    (field) => field.value !== asText(given[field.dataset.name]).replace(/\r\n?/g, "\n"),
  );
  const entries = edited.map(({ dataset: { name }, value }) => {
    try {
      return [name, typeof given[name] === "string" ? value : parse(value)];
    } catch {
      throw Error(`${name} must be ${typeof given[name] === "number" ? "a number, such as 12.5" : "written as JSON"}.`);
    }
  });
  return entries.length ? Object.fromEntries(entries) : undefined;
}
