// Hooks that draw a component again when the server, a log, an action or the clock has something new.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { server } from "./api.js";
import { changes, keep, kept } from "./kept.js";
import { follow, pause } from "./stream.js";

const LEAST_GAP_MS = 300;
const HIDDEN_MS = 30_000;
const WAS_UNREACHABLE = "The server gave no answer to that. It is back now, so try again.";

export function useEvent(target, name, handle) {
  const latest = useRef();
  latest.current = handle;
  useLayoutEffect(() => {
    const listener = (event) => latest.current(event);
    target.addEventListener(name, listener);
    return () => target.removeEventListener(name, listener);
  }, [target, name]);
}

/**
 * Loads now, every `ms`, and when `version` or a session changes, one request at a time. An error keeps the value.
 * `ms` may be a function of the value that was just loaded.
 */
export function usePoll(load, ms, version) {
  const [state, setState] = useState({});
  const poll = useRef({}).current;
  poll.load = load;
  useEffect(() => {
    let isOver = false,
      hadFailed = false;
    (async () => {
      while (!isOver) {
        const woken = new Promise((resolve) => (poll.wake = resolve));
        const found = await poll.load().then(
          (value) => ({ value, error: null }),
          (error) => ({ error }),
        );
        setState((earlier) => ({ ...earlier, ...found }));
        if (!found.error) server.dispatchEvent(new CustomEvent("reached", { detail: { hadFailed } }));
        hadFailed = Boolean(found.error);
        const gap = typeof ms === "function" ? ms(found.value) : ms;
        const wait = document.hidden ? HIDDEN_MS : found.error ? Math.min(gap, 2000) : gap;
        await Promise.all([pause(LEAST_GAP_MS), Promise.race([woken, pause(wait)])]);
      }
    })();
    return () => (isOver = true);
  }, []);
  const wake = () => poll.wake?.();
  useLayoutEffect(() => void wake(), [version]);
  useEvent(server, "changed", wake);
  useEvent(document, "visibilitychange", wake);
  return state;
}

/** Follows a log, and draws the component again as it changes, once a frame at most. */
export function useLog(log, hasEnded = false) {
  const [, redraw] = useState();
  useEffect(() => {
    const ending = new AbortController();
    let frame;
    const listener = () => (frame ??= requestAnimationFrame(() => ((frame = null), redraw({}))));
    log.listeners.add(listener);
    follow(log, ending.signal, hasEnded);
    return () => {
      ending.abort();
      log.listeners.delete(listener);
    };
  }, [log, hasEnded]);
}

/** `run` does something for the person. `state` is then "busy", and finally "done" or "failed". */
export function useAction() {
  const [status, setStatus] = useState({});
  async function run(action) {
    setStatus({ state: "busy" });
    try {
      setStatus({ state: "done", value: await action() });
    } catch (error) {
      setStatus({ state: "failed", error });
    }
  }
  // A failure of the server's that no poll has met is no outage, and its message still holds.
  useEvent(server, "reached", ({ detail: { hadFailed } }) => {
    const code = status.error?.status;
    if (code === 0 || (code >= 500 && hadFailed)) setStatus({ state: "failed", error: Error(WAS_UNREACHABLE) });
  });
  return { ...status, run, clearError: () => status.error && setStatus({}) };
}

/** The time in seconds. While `ticks`, the component is drawn again twice a second. */
export function useNow(ticks) {
  const [, redraw] = useState();
  useEffect(() => {
    const timer = ticks && setInterval(() => redraw({}), 500);
    return () => clearInterval(timer);
  }, [ticks]);
  return Date.now() / 1000;
}

/** State that outlasts a reload of this tab. Setting it to null brings back `initial`. */
export function useKept(name, initial) {
  const [, redraw] = useState();
  const fallback = useRef(initial).current;
  useEvent(changes, name, () => redraw({}));
  return [kept(name) ?? fallback, (value) => keep(name, value)];
}
