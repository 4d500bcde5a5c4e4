// The entry point: it signs the caller in, and draws the view that the address names.
// docs/page.md lists the other modules.

import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { get, list, server, token } from "./api.js";
import { Start } from "./composer.js";
import { Outcomes } from "./decisions.js";
import { useEvent, usePoll } from "./hooks.js";
import { Inbox } from "./inbox.js";
import { Session } from "./session.js";
import { Sidebar } from "./sidebar.js";
import { Access, Empty, Problem, html } from "./ui.js";

const LIST_MS = 3000;
const INBOX_PAGES = 10;

/** `dawam serve` prints its token in a link. It is moved out of the address, which people copy and browsers keep. */
function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (!given.has("token")) return false;
  token.set(given.get("token"));
  history.replaceState(
    null,
    "",
    given.has("session") ? `#/sessions/${encodeURIComponent(given.get("session"))}` : "#/",
  );
  return true;
}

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
  const enter = () => setAttempt(attempt + 1);
  useEvent(window, "hashchange", () => {
    if (takeToken()) enter();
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
  if (access) return html`<${Access.Provider} value=${access}><${Shell} ...${{ address, access, enter }} /><//>`;
  return error && html`<main class="gate"><${Problem} error=${error}>Trying again…<//></main>`;
}

function SignIn({ enter }) {
  function submit(event) {
    event.preventDefault();
    token.set(new FormData(event.target).get("token").trim().split("#token=").at(-1).split("&")[0]);
    enter();
  }
  return html`
    <main class="gate">
      <${Empty} icon="key" title="Sign in to Dawam">
        <p>Open the link that <code>dawam serve</code> printed, or paste its token.</p>
        <form onSubmit=${submit}>
          <input name="token" type="password" autocomplete="off" aria-label="Token" placeholder="Token"
            pattern="\\s*[!-~]+\\s*" required autofocus />
          <button class="primary">Sign in</button>
        </form>
        <${Problem} error=${token.get() && Error("That token is not accepted. The server may have a new one.")} />
        <p class="small">If this page is part of another site, sign in there first.</p>
      <//>
    </main>
  `;
}

function Shell({ address: { view, session }, access, enter }) {
  const [pages, setPages] = useState(1);
  const find = (query, most) => (access.listing ? list(query, most) : Promise.resolve({ summaries: [] }));
  const sessions = usePoll(() => find({}, pages), LIST_MS, pages);
  const held = usePoll(() => find({ held: true }, INBOX_PAGES), LIST_MS);
  // A root's summary has the calls of its whole tree, and they are answered through the root.
  const roots = held.value?.summaries.filter((summary) => !summary.parent);
  const waiting = roots?.reduce((sum, summary) => sum + summary.held.length, 0);

  useEffect(() => {
    document.title = `${waiting ? `(${waiting}) ` : ""}${session ? `${session} · ` : ""}Dawam`;
  }, [waiting, session]);
  const focusView = () => document.querySelector("main h1")?.focus();
  useEffect(() => void (view && view !== "new" && focusView()), [view, session]);

  const shown = view ?? (access.listing ? "inbox" : "new");
  return html`
    <div class="shell ${view ? "has-view" : ""}">
      <button class="skip" onClick=${focusView}>Skip the list of sessions</button>
      <${Sidebar} ...${{ sessions, waiting, session, access, enter }} view=${shown} more=${() => setPages(pages + 1)} />
      <main>
        ${shown === "sessions" && html`<${Session} key=${session} session=${session} />`}
        ${shown === "inbox" && html`<${Inbox} roots=${roots} error=${held.error} hasMore=${held.value?.hasMore} />`}
        ${shown === "new" && html`<${Start} />`}
        <${Outcomes} isInInbox=${shown === "inbox"} />
      </main>
    </div>
  `;
}

takeToken();
render(html`<${App} />`, document.body);
