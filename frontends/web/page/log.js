// A session's events, folded into what the page draws. Nothing here touches the network or the document.
//
// `entries` are the rows of the conversation: inputs, replies, calls, files, notices, recoveries and forks. `turns` and
// each call's `spans` are the bars of the timeline. Both belong to a `task`, which lasts until no input is unanswered.
// An input that the model cannot see yet is in `waiting`, and becomes an entry where the model sees it.

import { parse } from "./api.js";

const KEPT_LOGS = 5;
const ENDINGS = { failed: "error", limit: "warning", stopped: "plain" };
const NOT_STEPS = ["notice", "fork"];
const NOTES = {
  "cut-off": "The reply reached the output limit, so the model is asked to go on.",
  empty: "The reply was empty, so the model is asked again.",
  call: "The model's call could not be read, so it is asked again.",
  repeat: "The model repeats a call that fails, and is told so.",
};

const logs = new Map();

/** The latest few logs are kept, so that going back to a session reads only its new items. */
export function logOf(session) {
  const log = logs.get(session) ?? new Log(session);
  logs.delete(session);
  logs.set(session, log);
  if (logs.size > KEPT_LOGS) logs.delete(logs.keys().next().value);
  return log;
}

export class Log {
  listeners = new Set();
  /** Grows with each item, here or in a subagent's log. */
  revision = 0;
  problem = null;
  live = {};

  constructor(session, parent = null) {
    Object.assign(this, { session, parent });
    this.clear();
  }

  clear() {
    this.items = [];
    /** What became of each message, by id: "arrived", then "taken" or "rejected". */
    this.fates = new Map();
    this.seq = 0;
    this.#begin();
  }

  take(events) {
    for (const event of events) {
      if (event.kind === "delta") this.draft = (event.first ? "" : this.draft) + event.text;
      else if (event.kind === "live") this.live = event;
      else if (event.seq > this.seq) this.#append(event);
    }
    this.changed();
  }

  connected() {
    this.live = {};
    this.report(null);
  }

  report(problem) {
    this.problem = problem;
    // Without a connection, nothing would say that a wait or an error has ended.
    if (problem) this.live = { output: this.live.output };
    this.changed();
  }

  changed() {
    for (const listener of this.listeners) listener();
    this.parent?.changed();
  }

  #begin() {
    Object.assign(this, { entries: [], turns: [], turn: null, draft: "", task: null, canContinue: false });
    this.calls = new Map();
    this.unanswered = new Map();
    this.waiting = new Map();
  }

  #append(item) {
    this.items.push(item);
    this.seq = item.seq;
    for (let log = this; log; log = log.parent) log.revision++;
    if (item.kind === "fork") return this.#rewind(item);
    this.#noteFate(item);
    this.#apply(item);
  }

  #noteFate({ kind, id, input, inputs }) {
    if (kind === "arrived") this.fates.set(input.id, "arrived");
    if (kind === "rejected") this.fates.set(id, "rejected");
    if (kind === "input") this.fates.set(id, "taken");
    if (kind === "answer") for (const one of inputs) this.fates.set(one, "taken");
  }

  /** Folds the fork's branch from its start. The item gets what only the branch before it can tell. */
  #rewind(fork) {
    const branch = currentBranch(this.items),
      seqs = new Set(branch.map((item) => item.seq));
    fork.setAside = this.entries.filter((entry) => !seqs.has(entry.seq) && !NOT_STEPS.includes(entry.kind)).length;
    fork.bringsBack = !currentBranch(this.items.slice(0, -1)).some((item) => item.seq === fork.point.seq);
    this.#begin();
    for (const item of branch) this.#apply(item);
  }

  #apply(item) {
    const call = this.calls.get(item.call_id),
      turn = this.turn?.number;
    switch (item.kind) {
      case "arrived":
        return item.input.type === "external-input" && this.#input(item, item.input, false);
      case "input":
        return this.#input(item, item, item.delivery !== "queue");
      case "dequeued":
        return this.#input(item, { ...this.unanswered.get(item.id), ...item }, true);
      case "rejected":
        this.unanswered.delete(item.id);
        this.waiting.delete(item.id);
        return this.#notice(item, "error", `A message was refused: ${item.reason}`);
      case "turn":
        this.canContinue = false;
        for (const input of this.waiting.values()) if (input.hasJoined && !item.compaction) this.#place(input);
        this.task ??= { key: item.seq, title: "Continued" };
        this.turn = {
          start: item.at,
          kind: "turn",
          task: this.task,
          seq: item.seq,
          number: item.number,
          replyKey: `reply ${item.seq}`,
          compacts: Boolean(item.compaction),
        };
        return this.turns.push(this.turn);
      case "response":
        if (item.text) this.#reply(item, { through: item.seq, turn });
        this.#endTurn(item);
        for (const { id, name, arguments: written } of item.calls ?? []) {
          const entry = { kind: "call", key: id, id, tool: name, arguments: readArguments(written) };
          this.calls.set(id, this.#add(item, { ...entry, state: "running", spans: [], turn }));
        }
        return;
      case "compaction":
        this.#endTurn(item);
        return this.#notice(
          item,
          "plain",
          `Earlier turns were ${item.failure ? "left out" : "summarized"} to save room.`,
        );
      case "aborted":
        if (item.text && !this.turn?.compacts) this.#reply(item, { isCutOff: true });
        return this.#endTurn(item);
      case "trial":
        return this.#endTurn(item);
      case "recovery":
        return this.#recovery(item);
      case "note":
        return NOTES[item.cause] && this.#notice(item, "warning", NOTES[item.cause]);
      case "settings":
        return item.warnings?.forEach((warning) => this.#notice(item, "warning", warning));
      case "crash":
        return this.#notice(item, "error", `A crash was reported${item.reason ? `: ${item.reason}` : "."}`);
      case "control":
        return this.#control(item);
      case "bulletin":
        return pass(this.calls.get(item.bulletin.call_id), item.bulletin.rests ? "waiting" : "agent", item.at);
      case "answer":
        return this.#answer(item);
      case "fork":
        return this.#fork(item);
      default:
        return call && this.#applyToCall(call, item);
    }
  }

  #applyToCall(call, item) {
    switch (item.kind) {
      case "call":
        if (item.arguments) Object.assign(call, { original: call.arguments, arguments: readArguments(item.arguments) });
        return pass(call, item.held ? "held" : "running", item.at);
      case "operation":
        call.isCancelled ||= item.state === "cancelled";
        return item.state === "running" && pass(call, "running", item.at);
      case "waiting":
        return pass(call, { agent: "agent", question: "question" }[item.wait.on] ?? "waiting", item.at);
      case "child":
        return (call.child = new Log(item.session, this));
      case "cancelling":
        return (call.isCancelled = true);
      case "background":
        return (call.isInBackground = true);
      case "exit":
        call.isInBackground = false;
        return (call.exit = item);
      case "result":
        call.result = item;
        if (call.spans.length) call.spans.at(-1).end = item.at;
        call.state = item.is_error ? "failed" : "done";
        if (item.cause === "cancelled" || (item.is_error && call.isCancelled)) call.state = "cancelled";
        if (item.cause === "lost") call.state = "lost";
        if (call.decision?.action === "deny") call.state = "denied";
    }
  }

  #add(item, entry) {
    const { length } = this.entries;
    this.entries.push({ key: `${item.seq}.${length}`, seq: item.seq, at: item.at, task: this.task, ...entry });
    return this.entries[length];
  }

  /** A reply has the key that it had while it streamed, so its elements stay, and with them a selection. */
  #reply(item, fields) {
    this.#add(item, { kind: "reply", key: this.turn?.replyKey ?? item.seq, text: item.text, ...fields });
  }

  #notice(item, tone, text) {
    this.#add(item, { kind: "notice", tone, text });
  }

  /** An input that joins the conversation during a turn is not part of that turn's request, so it waits too. */
  #input(item, { id, text, typed, images, files, holder = item.seq }, hasJoined) {
    const { seq, at } = item,
      input = { kind: "input", key: `input ${seq}`, seq, at, id, text, typed, images, files, holder, hasJoined };
    if (hasJoined) this.task ??= { key: item.seq, title: typed || text };
    this.unanswered.set(id, input);
    this.waiting.delete(id);
    const isBehind = this.turn || [...this.waiting.values()].some((other) => other.hasJoined);
    if (hasJoined && !isBehind) this.#place(input);
    else this.waiting.set(id, input);
  }

  #place(input) {
    this.waiting.delete(input.id);
    this.#add(input, input);
  }

  #settle(id) {
    if (this.waiting.has(id)) this.#place(this.waiting.get(id));
    this.unanswered.delete(id);
  }

  #endTurn(item) {
    if (this.turn) this.turn.end = item.at;
    this.turn = null;
    this.draft = "";
  }

  /** Recovering from one provider error can take many attempts, which share a row. */
  #recovery(item) {
    const last =
      this.entries.at(-1)?.kind === "recovery" ? this.entries.at(-1) : this.#add(item, { kind: "recovery", texts: [] });
    last.texts.push(item.text ?? "The model's provider failed, so another way is tried.");
  }

  #control({ control, refusal }) {
    const call = this.calls.get(control.call_id);
    if (call && !refusal && ["approve", "deny"].includes(control.action)) call.decision = control;
  }

  #fork(item) {
    this.#endTurn(item);
    this.canContinue = item.point.unfinished || Object.keys(item.open_calls ?? {}).length > 0;
    this.task = null;
    for (const input of this.waiting.values()) if (!input.hasJoined) this.waiting.delete(input.id);
    for (const id of this.unanswered.keys()) this.#settle(id);
    this.#add(item, { kind: "fork", text: forkInWords(item), setAside: item.setAside });
  }

  /** A call's files move down to the answer, since the call may be far above it. */
  #files(answer) {
    const results = new Set(answer.files.map((file) => file.seq));
    for (const call of this.calls.values()) call.hasFilesInAnswer ||= results.has(call.result?.seq);
    this.#add(answer, { kind: "files", files: answer.files });
  }

  #answer(item) {
    const last = this.entries.at(-1);
    // A fork at a reply keeps its answer too, so that the new session is at rest.
    if (last?.kind === "reply" && item.state === "answered" && last.through === last.seq) last.through = item.seq;
    if (item.files) this.#files(item);
    item.inputs.forEach((id) => this.#settle(id));
    if (![...this.unanswered.values()].some((input) => input.hasJoined)) this.task = null;
    if (!ENDINGS[item.state]) return;
    this.canContinue = true;
    this.#notice(item, ENDINGS[item.state], item.state === "stopped" ? "Stopped" : item.text);
  }
}

/** A call keeps one row, however often it passes between working and waiting. */
function pass(call, state, at) {
  const span = call?.spans.at(-1);
  if (!call || call.result || span?.kind === state) return;
  if (span) span.end = at;
  call.state = state;
  call.spans.push({ start: at, kind: state });
}

function forkInWords({ parent, point, bringsBack }) {
  if (parent) return `Forked from ${parent}`;
  if (point.seq === 1) return "The conversation begins anew";
  return bringsBack ? "The conversation was brought back" : "The conversation was rewound to here";
}

/** A fork abandons the items between its point and itself, and the inputs that its reply had not seen. */
function currentBranch(items) {
  const branch = [],
    unseen = new Set();
  let through = Infinity;
  for (const item of items.toReversed()) {
    if (item.seq > through) continue;
    if (!unseen.has(item.seq)) branch.push(item);
    item.point?.unseen?.forEach((seq) => unseen.add(seq));
    through = item.kind === "fork" ? item.point.seq : item.seq - 1;
  }
  return branch.reverse();
}

/** A model's arguments need not be a JSON object, or even JSON. */
function readArguments(written) {
  try {
    const value = parse(written || "{}");
    if (value && Object.getPrototypeOf(value) === Object.prototype) return value;
  } catch {}
  return { arguments: written };
}
