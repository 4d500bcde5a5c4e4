// Every held call and question, of all sessions.

import { at, get } from "./api.js";
import { count, labelsOf, linkTo, visible } from "./format.js";
import { usePoll } from "./hooks.js";
import { Requests, awaitsDiff } from "./requests.js";
import { Bar, Empty, Icon, Labels, Problem, html } from "./ui.js";

export function Inbox({ roots, error, hasMore }) {
  // Oldest first, so that a new one does not move what is being read.
  const ordered = roots?.toSorted((one, other) => one.held[0].started - other.held[0].started) ?? [];
  const about =
    ordered.length > 0 && `${count(ordered.length, "session")} ${ordered.length > 1 ? "wait" : "waits"} for a person`;
  return html`
    <${Bar} title="Inbox" about=${about} />
    <div class="scroller">
      <div class="column">
        <${Problem} error=${error}>Trying again…<//>
        ${roots?.length === 0 && html`
          <${Empty} icon="check" title="Nothing needs you">
            <p>When an agent wants an approval or has a question, it shows up here.</p>
          <//>
        `}
        ${ordered.map((summary) => html`<${Group} key=${summary.session} summary=${summary} />`)}
        ${hasMore && html`<p class="notice">More will be listed once these are answered.</p>`}
      </div>
    </div>
  `;
}

/** Loads the status, since a summary has only previews of calls, and a person must see all that they approve. */
function Group({ summary }) {
  const { session, updated } = summary;
  // A diff's arrival does not change the summary.
  const gap = (found) => (found?.pending_approvals.some(awaitsDiff) ? 1000 : 60_000);
  const { value: status, error } = usePoll(() => get(at(session)), gap, updated);
  return html`
    <section class="group">
      <header>
        <h2><a href=${linkTo(session)}>${visible(session)}<${Icon} name="chevron" /></a></h2>
        <${Labels} labels=${labelsOf(summary)} />
      </header>
      <${Problem} error=${error?.status !== 0 && error} />
      ${status && html`<${Requests} session=${session} status=${status} isInInbox />`}
    </section>
  `;
}
