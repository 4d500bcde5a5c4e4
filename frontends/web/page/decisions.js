// What became of each held call and question that this page has shown.
//
// A card goes away as soon as its call is decided, whoever decided it, so a card cannot show the outcome. The outcome
// is kept here, and `Outcomes` draws it below whichever view is open.

import { useLayoutEffect, useState } from "preact/hooks";
import { Refusal, at, get, post, randomId, server } from "./api.js";
import { linkTo, visible } from "./format.js";
import { useEvent, useKept } from "./hooks.js";
import { keep } from "./kept.js";
import { Log } from "./log.js";
import { pause, read } from "./stream.js";
import { IconButton, html } from "./ui.js";

const RETRY_MS = 1000;
const FIRST_WAIT_SECONDS = 2;
const READS = 10;
const PLAIN_OUTCOMES = 3;
const WORDS = { approve: ["approval", "approved"], deny: ["denial", "denied"], result: ["answer", "answered"] };

const decisions = new Map();
const changes = new EventTarget();

class Decision {
  /** The control that this page sent, if any. */
  action = null;
  /** That control's state: "sending", "unconfirmed" or "unread", and finally "taken" or "refused". */
  state = null;
  error = null;
  /** What the log says became of the call, in words. */
  outcome = null;

  get isPending() {
    return ["sending", "unconfirmed", "unread"].includes(this.state);
  }

  /** Whether the person began to decide the call, and something else happened to it. */
  get isUpset() {
    if (this.state === "refused") return Boolean(this.outcome) || !this.hasCard;
    return !this.state && Boolean(this.outcome && this.hasBegun);
  }

  set(fields) {
    Object.assign(this, fields, { changed: performance.now() });
    changes.dispatchEvent(new Event("change"));
  }

  async send(payload) {
    this.set({ action: payload.action, state: "sending", error: null });
    const answer = await this.#deliver({ id: randomId(), type: "control", payload }).catch((error) => ({
      text: error.message,
    }));
    if (answer.state === "answered") {
      this.set({ state: "taken" });
      if (!this.hasCard) keep(draftName(this), null);
    } else {
      await this.readOutcome(this.hasCard ? 1 : READS);
      this.set({ state: "refused", error: new Refusal(400, answer.text) });
    }
    server.dispatchEvent(new Event("changed"));
  }

  /** Waits for the session's verdict, however long that takes. An input's id makes it safe to send again. */
  async #deliver(input) {
    for (let wait = FIRST_WAIT_SECONDS, isDelivered = false, mayHaveArrived = false; ; wait = 0) {
      try {
        if (!isDelivered) await post(at(this.session, "inputs"), input);
        mayHaveArrived = true;
        // A long wait would hold one of the browser's few connections.
        const answer = await get(`${at(this.session, "answers", input.id)}?wait=${wait}`);
        if (!["unknown", "pending"].includes(answer.state)) return answer;
        isDelivered = answer.state === "pending";
        this.set({ state: "unread" });
      } catch (error) {
        // Once the decision may have arrived, the failure of a later request does not mean that it was refused.
        if (error.status >= 400 && error.status < 500 && !mayHaveArrived) throw error;
        mayHaveArrived = true;
        this.set({ state: "unconfirmed" });
      }
      await pause(RETRY_MS);
    }
  }

  /** Reads the log of the call's own session. The log may lag behind the status, so this tries up to `times` times. */
  async readOutcome(times) {
    const { session, call_id: path } = this.call,
      log = new Log(session ?? this.session);
    if (!session) log.seq = this.seq;
    while (!this.outcome) {
      await read(log, false, AbortSignal.timeout(30_000)).catch(() => {});
      const outcome = outcomeIn(log.items, path.split("/").at(-1));
      if (outcome) this.set({ outcome });
      else if (--times > 0) await pause(RETRY_MS);
      else return;
    }
  }
}

function outcomeIn(items, id) {
  const own = items.filter((item) => (item.call_id ?? item.control?.call_id) === id && !item.refusal);
  const opens = (item) => (item.kind === "call" && item.held && !item.arguments) || item.wait?.on === "question";
  const later = own.slice(own.findLastIndex(opens) + 1);
  const control = later.find((item) => WORDS[item.control?.action])?.control;
  const answer = later.find((item) => item.kind === "result")?.text;
  if (control?.action === "result") return `It was answered by someone else${answer ? `: ${answer}` : "."}`;
  if (control) {
    const changed = control.replace || Object.keys(control.arguments ?? {}).length > 0;
    const verb = WORDS[control.action][1] + (changed ? " with changes" : "");
    const words = `It was ${verb} by ${control.by ?? "someone else"}`;
    return control.reason ? `${words}: ${control.reason}` : `${words}.`;
  }
  const state = later.find((item) => item.kind === "operation")?.state;
  if (state === "running") return "A rule has allowed it.";
  return state && (state === "cancelled" ? "It was cancelled." : "It has ended.");
}

function useChanges() {
  const [, redraw] = useState();
  useEvent(changes, "change", () => redraw({}));
}

/** A session that was removed and started again uses the same ids, so the call's time is part of the name. */
const draftName = ({ session, call }) => `card ${session} ${call.call_id} ${call.started} ${call.waits_for}`;

/** What the person has entered in a card, and a function that changes some of it. It is kept until it is taken. */
export function useDraft(request, empty) {
  const [draft, setDraft] = useKept(draftName(request), empty);
  return [draft, (change) => setDraft({ ...draft, ...change })];
}

/**
 * The decision that belongs to a card. `seq` comes from the status that lists the call, and `hasBegun` says that the
 * person has opened a form or typed. `isInInbox` matters because only a conversation shows decisions by itself.
 */
export function useDecision({ session, call, seq, isInInbox }, hasBegun) {
  const [decision] = useState(() => {
    const key = `${session} ${call.call_id} ${call.waits_for}`;
    if (decisions.get(key)?.isPending) return decisions.get(key);
    decisions.delete(key);
    return decisions.set(key, Object.assign(new Decision(), { key })).get(key);
  });
  Object.assign(decision, { session, call, seq, isInInbox, hasBegun, address: location.hash });
  useChanges();
  useLayoutEffect(() => {
    decision.set({ hasCard: true });
    return () => {
      decision.set({ hasCard: false });
      if (decision.state === "taken") keep(draftName(decision), null);
      const hasEnded = decision.address === location.hash;
      if (decision.isPending || decision.state === "taken") return;
      if (hasEnded && (decision.isInInbox || decision.hasBegun || decision.state)) decision.readOutcome(READS);
      else decisions.delete(decision.key);
    };
  }, []);
  return decision;
}

export function inWords({ state, action, outcome, error }) {
  const [noun, verb] = WORDS[action] ?? [];
  if (state === "taken") return `You ${verb} it.`;
  if (state === "refused") return `Your ${noun} had no effect${outcome ? `. ${outcome}` : `: ${error.message}`}`;
  if (state === "unconfirmed") return `Your ${noun} may have arrived, but the server has not said so. Trying again…`;
  if (state === "unread") return `Your ${noun} was sent, and waits for a worker to read it.`;
  return state ? `Sending your ${noun}…` : outcome;
}

/** An outcome that the person did not intend stays until it is dismissed. The inbox also shows the latest others. */
export function Outcomes({ isInInbox }) {
  useChanges();
  useLayoutEffect(() => () => decisions.clear(), []);
  const all = [...decisions.values()];
  const isPlain = (one) => isInInbox && one.isInInbox && !one.isUpset && (one.state === "taken" || one.outcome);
  const shown = new Set([
    ...all.filter((one) => one.isUpset || (one.isPending && !one.hasCard)),
    ...all.filter(isPlain).toSorted((one, other) => other.changed - one.changed).slice(0, PLAIN_OUTCOMES),
  ]);
  return html`
    <section class="outcomes" aria-label="Outcomes" aria-live="polite">
      ${[...shown].map((one) => html`<${Outcome} key=${one.key} decision=${one} />`)}
    </section>
  `;
}

function Outcome({ decision }) {
  const { key, session, call, isUpset, isPending } = decision;
  const subject = call.waits_for === "question" ? "A question" : visible(call.tool);
  return html`
    <div class="outcome ${isUpset ? "is-upset" : ""}">
      <p role=${isUpset ? "alert" : null}>
        <strong>${subject}</strong> in <a href=${linkTo(session)}>${visible(session)}</a>: ${visible(inWords(decision))}
      </p>
      ${!isPending && html`
        <${IconButton} icon="cross" label="Dismiss" onClick=${() => (decisions.delete(key), decision.set({}))} />
      `}
    </div>
  `;
}
