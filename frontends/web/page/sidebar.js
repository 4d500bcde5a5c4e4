// The list of sessions, with the title, state and cost of each.

import { useState } from "preact/hooks";
import { list, token } from "./api.js";
import { ago, cost, labelsOf, linkTo, moment, visible } from "./format.js";
import { useKept, usePoll } from "./hooks.js";
import { NO_SEARCH, Search, queryOf } from "./search.js";
import { signOut } from "./signin.js";
import { Icon, Labels, Notice, Problem, State, html } from "./ui.js";

export const LIST_MS = 3000;
/** To sort or to search for words, the server reads up to 1,000 sessions. */
const SCAN_MS = 10_000;
const PAGES_OF_WORDS = 5;

export const Sidebar = ({ waiting, view, session, access }) => html`
  <nav class="sidebar" aria-label="Sessions">
    <div class="brand">
      <img src="page/icon.svg" alt="" width="26" height="26" /><strong>Dawam</strong>
      ${access.write && html`<a class="button" href="#/new" aria-label="New session"><${Icon} name="plus" />New</a>`}
    </div>
    ${access.listing && html`
      <a class="place" href="#/inbox" aria-current=${view === "inbox" && "page"}>
        <${Icon} name="inbox" />Inbox ${waiting > 0 && html`<span class="badge">${waiting}</span>`}
      </a>
      <${Sessions} session=${session} />
    `}
    ${token.get() && html`<button class="quiet leave" onClick=${signOut}>Sign out</button>`}
  </nav>
`;

function Sessions({ session }) {
  const [search, setSearch] = useKept("search", NO_SEARCH);
  const [more, setMore] = useState(0);
  const query = queryOf(search),
    sought = String(query),
    hasWords = query.has("text");
  // The server skips the rows that lack the words, so most of those pages are short.
  const load = () => (hasWords ? list(query, PAGES_OF_WORDS * (more + 1), 200) : list(query, more + 1, 50));
  const { value, error } = usePoll(
    async () => ({ ...(await load()), sought }),
    hasWords || query.has("order") ? SCAN_MS : LIST_MS,
    `${more} ${sought}`,
  );
  const isStale = value?.sought !== sought,
    found = isStale && error ? null : value;
  const none = found?.hasMore ? "None so far." : found?.sought ? "No session matches." : "No sessions yet.";
  return html`
    <${Search} search=${search} setSearch=${(next) => (setSearch(next), setMore(0))} summaries=${value?.summaries} />
    <${Problem} error=${error} />
    ${found?.isPartial && html`<${Notice}>Only the newest 1,000 were sorted. Narrow them by a label or a state.<//>`}
    <ul key=${found?.sought} aria-busy=${isStale}>
      ${found?.summaries.map(
        (one) => html`<${Row} key=${one.session} summary=${one} isOpen=${one.session === session} />`,
      )}
      ${found?.summaries.length === 0 && html`<li class="none">${none}</li>`}
      ${found?.hasMore && html`
        <li key="" class="none"><button class="quiet" onClick=${() => setMore(more + 1)}>List more</button></li>
      `}
    </ul>
  `;
}

/** A summary dates from its session's last change of state, so a running session may have spent more since. */
function spent({ state, usage }) {
  const mayBeMore = state === "running" && usage.cost >= 0.005;
  return usage.cost > 0 && `${cost(usage.cost)}${mayBeMore ? "+" : ""}`;
}

const Row = ({ summary, isOpen }) => html`
  <li>
    <a class="row" href=${linkTo(summary.session)} aria-current=${isOpen && "page"}>
      <span class="name" dir="auto">${summary.title ?? visible(summary.session)}</span>
      <span class="cost">${spent(summary)}</span>
      <span class="facts">
        <${State} state=${summary.state} isHeld=${summary.held.length > 0} failure=${summary.failure} />
        <time title=${moment(summary.updated)}>${ago(summary.updated)}</time>
        ${summary.title && html`<span class="id">${visible(summary.session)}</span>`}
      </span>
      <${Labels} labels=${labelsOf(summary)} />
    </a>
  </li>
`;
