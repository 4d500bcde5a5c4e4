// Keeps a Log up to date. Each connection asks for what follows the log's last item, so none is lost or repeated.
//
// A browser allows six connections to a host over HTTP/1.1, for all its tabs together. So a hidden tab holds none, and
// a visible one holds two: the session's, and one subagent's. Further subagents are polled.

import { Refusal, at, request } from "./api.js";

const MOST_STREAMS = 2;
const POLL_MS = 2000;
const RETRY_MS = 1000;
const SILENCE_MS = 45_000; // The server sends a comment every 15 s.

let streams = 0;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Follows until `signal` aborts. If `hasEnded`, it stops once it has read the log to its end. */
export async function follow(log, signal, hasEnded = false) {
  while (!signal.aborted) {
    if (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
      continue;
    }
    const stays = !hasEnded && (!log.parent || streams < MOST_STREAMS);
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    streams += stays;
    try {
      await read(log, stays, AbortSignal.any([signal, hidden.signal]));
      if (hasEnded) return;
    } catch (error) {
      if (signal.aborted || hidden.signal.aborted) continue;
      // The session was removed, and its id may be in use again.
      if (error.status === 409) log.clear();
      else log.report(error instanceof Refusal ? error : new Refusal(0, "The connection to the server broke."));
    } finally {
      streams -= stays;
      hidden.abort();
    }
    await pause(stays ? RETRY_MS : POLL_MS);
  }
}

/** One connection. EventSource cannot send a token, and each event's data is one line of JSON. */
export async function read(log, stays, signal) {
  const silent = new AbortController();
  let timer,
    rest = "";
  const heard = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silent.abort(), SILENCE_MS);
  };
  try {
    heard();
    const path = `${at(log.session, "events")}?after=${log.seq}&follow=${stays}`;
    const response = await request(path, { signal: AbortSignal.any([signal, silent.signal]) });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    log.connected();
    for (let chunk; !(chunk = await reader.read()).done; heard()) {
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      const events = lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice(6)));
      log.take(events);
      const error = events.find((event) => event.kind === "error");
      if (error) throw new Refusal(error.status, error.error);
    }
  } finally {
    clearTimeout(timer);
    silent.abort();
  }
}
