// The entry point: it signs the caller in, and draws the view that the address names.
// docs/page.md lists the other modules.

import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { get, list, server } from "./api.js";
import { Start } from "./composer.js";
import { Outcomes } from "./decisions.js";
import { useEvent, usePoll } from "./hooks.js";
import { Inbox } from "./inbox.js";
import { Session } from "./session.js";
import { LIST_MS, Sidebar } from "./sidebar.js";
import { SignIn, leaveIfSignedOut, takeLinksToken } from "./signin.js";
import { Access, Problem, html } from "./ui.js";

const INBOX_PAGES = 3;

function readAddress() {
  const [, view, session] = location.hash.match(/^#\/(inbox$|new$|sessions(?=\/.))\/?(.*)/) ?? [];
  try {
    return { view, session: view === "sessions" ? decodeURIComponent(session) : null };
  } catch {
    return {};
  }
}

function App() {
  const [address, setAddress] = useState(readAddress);
  const [attempt, setAttempt] = useState(0);
  const enter = () => setAttempt((before) => before + 1);
  useEffect(() => void leaveIfSignedOut(), [attempt]);
  useEvent(window, "hashchange", () => {
    takeLinksToken().then((hadToken) => hadToken && enter());
    setAddress(readAddress());
  });
  // Another tab has opened a new link, or has signed out.
  useEvent(window, "storage", (event) => event.key?.startsWith("dawam token") && enter());
  return html`<${Gate} key=${attempt} address=${address} enter=${enter} />`;
}

function Gate({ address, enter }) {
  const [refusals, setRefusals] = useState(0);
  const { value: access, error } = usePoll(() => get("access"), 60_000, refusals);
  useEvent(server, "refused", () => !error && setRefusals(refusals + 1));
  if (error?.status === 401) return html`<${SignIn} enter=${enter} />`;
  if (access) return html`<${Access.Provider} value=${access}><${Shell} ...${{ address, access }} /><//>`;
  return error && html`<main class="gate"><${Problem} error=${error}>Trying again…<//></main>`;
}

function Shell({ address: { view, session }, access }) {
  const findHeld = async () => (access.listing ? list({ held: true }, INBOX_PAGES, 200) : { summaries: [] });
  const held = usePoll(findHeld, LIST_MS);
  // A root's summary has the calls of its whole tree, and they are answered through the root.
  const roots = held.value?.summaries.filter((summary) => !summary.parent);
  const waiting = roots?.reduce((sum, summary) => sum + summary.held.length, 0);

  const [titled, setTitled] = useState({});
  const name = (titled.session === session && titled.title) || session;
  useEffect(() => {
    document.title = `${waiting ? `(${waiting}) ` : ""}${name ? `${name} · ` : ""}Dawam`;
    return () => (document.title = "Dawam");
  }, [waiting, name]);
  const focusView = () => document.querySelector("main h1")?.focus();
  const isTyping = () => document.activeElement.matches(".composer textarea");
  useEffect(() => void (view && view !== "new" && !isTyping() && focusView()), [view, session]);

  const shown = view ?? (access.listing ? "inbox" : "new");
  return html`
    <div class="shell ${view ? "has-view" : ""}">
      <button class="skip" onClick=${focusView}>Skip the list of sessions</button>
      <${Sidebar} ...${{ waiting, session, access }} view=${shown} />
      <main>
        ${shown === "sessions" && html`<${Session} key=${session} session=${session} setTitled=${setTitled} />`}
        ${shown === "inbox" && html`<${Inbox} roots=${roots} error=${held.error} hasMore=${held.value?.hasMore} />`}
        ${shown === "new" && html`<${Start} />`}
        <${Outcomes} isInInbox=${shown === "inbox"} />
      </main>
    </div>
  `;
}

await takeLinksToken();
render(html`<${App} />`, document.body);
