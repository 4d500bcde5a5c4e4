// The list of sessions, with the state and cost of each.

import { useState } from "preact/hooks";
import { token } from "./api.js";
import { ago, cost, labelsOf, linkTo } from "./format.js";
import { Icon, Labels, Problem, State, html } from "./ui.js";

export function Sidebar({ sessions: { value, error }, waiting, view, session, access, more, enter }) {
  const [sought, setSought] = useState("");
  const matches = (summary) =>
    [summary.session, ...labelsOf(summary)].join(" ").toLowerCase().includes(sought.toLowerCase());
  const shown = value?.summaries.filter(matches);
  const none = sought ? "None of the listed sessions matches." : "No sessions yet.";
  return html`
    <nav class="sidebar" aria-label="Sessions">
      <div class="brand">
        <img src="page/icon.svg" alt="" width="26" height="26" /><strong>Dawam</strong>
        ${access.write && html`<a class="button" href="#/new" aria-label="New session"><${Icon} name="plus" />New</a>`}
      </div>
      ${access.listing && html`
        <a class="place" href="#/inbox" aria-current=${view === "inbox" && "page"}>
          <${Icon} name="inbox" />Inbox ${waiting > 0 && html`<span class="badge">${waiting}</span>`}
        </a>
        <input type="search" placeholder="Filter by name or label" aria-label="Filter sessions"
          onInput=${(event) => setSought(event.target.value)} />
      `}
      <${Problem} error=${error} />
      <ul>
        ${shown?.map((one) => html`<${Row} key=${one.session} summary=${one} isOpen=${one.session === session} />`)}
        ${access.listing && shown?.length === 0 && html`<li class="none">${none}</li>`}
        ${value?.hasMore && html`<li class="none"><button class="quiet" onClick=${more}>List more</button></li>`}
      </ul>
      ${token.get() && html`<button class="quiet leave" onClick=${() => (token.forget(), enter())}>Sign out</button>`}
    </nav>
  `;
}

/** A summary dates from its session's last change of state, so a running session may have spent more since. */
const spent = ({ state, usage }) => usage.cost > 0 && `${cost(usage.cost)}${state === "running" && usage.cost >= 0.005 ? "+" : ""}`;

const Row = ({ summary, isOpen }) => html`
  <li>
    <a class="row" href=${linkTo(summary.session)} aria-current=${isOpen && "page"}>
      <span class="name">${summary.session}</span>
      <span class="cost">${spent(summary)}</span>
      <span class="facts">
        <${State} state=${summary.state} isHeld=${summary.held.length > 0} />
        <span>${ago(summary.updated)}</span>
      </span>
      <${Labels} labels=${labelsOf(summary)} />
    </a>
  </li>
`;
