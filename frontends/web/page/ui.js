// The small parts that every view uses. `html` puts a value in as text, never as markup.

import htm from "htm";
import { createContext, h } from "preact";
import { useContext } from "preact/hooks";

export const html = htm.bind(h);

/** The reply of `GET /access`. The page uses it only to hide what the server would refuse anyway. */
export const Access = createContext();

export function useMay() {
  const { write, grants } = useContext(Access);
  return (grant) => write && (!grant || grants.includes(grant));
}

/** A function that shows the request of a session's turn. It is false unless the caller has the grant `requests`. */
export const ShowRequest = createContext(false);

const ICONS = {
  agent: "M6 4v8a4 4 0 0 0 4 4h9M15 12l4 4-4 4",
  alert: "M12 4l9 16H3zM12 10v4M12 17v.1",
  attach: "M19 11l-7.5 7.5a4.6 4.6 0 0 1-6.5-6.5l8-8a3 3 0 0 1 4.3 4.3l-8 8a1.4 1.4 0 0 1-2-2L14 7.5",
  back: "M15 5l-7 7 7 7",
  check: "M5 13l4.5 4.5L19 7",
  chevron: "M9 6l6 6-6 6",
  clock: "M12 3a9 9 0 1 0 .01 0M12 7v5l3 2",
  cross: "M6 6l12 12M18 6L6 18",
  down: "M12 5v14M6 13l6 6 6-6",
  file: "M6 3h8l5 5v13H6zM14 3v5h5",
  fork: "M7 8v8M17 8c0 5-10 2-10 8M7 3a2.5 2.5 0 1 0 .01 0M17 3a2.5 2.5 0 1 0 .01 0M7 16a2.5 2.5 0 1 0 .01 0",
  held: "M12 3l8 3v6c0 4.5-3.5 7.5-8 9-4.5-1.5-8-4.5-8-9V6zM10 9.5v5M14 9.5v5",
  image: "M6 4h12a2 2 0 0 1 2 2v12a2 2 0 0 1-2 2H6a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2M4 17l5-5 8 8M15 9v.1",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1.5 3h5l1.5-3h5",
  key: "M8 11a4.5 4.5 0 1 0 .01 0M11.5 12.5L20 4M16 8l3 3",
  out: "M14 4h6v6M20 4l-9 9M18 14v6H4V6h6",
  plus: "M12 5v14M5 12h14",
  question: "M12 3a9 9 0 1 0 .01 0M9.5 9.5a2.5 2.5 0 1 1 3.7 2.2c-.8.5-1.2 1-1.2 1.8M12 17v.1",
  request: "M9 7l-5 5 5 5M15 7l5 5-5 5",
  send: "M12 19V5M6 11l6-6 6 6",
  spinner: "M12 4a8 8 0 1 1-8 8",
  stop: "M7 7h10v10H7z",
  timeline: "M4 6h9M9 12h11M6 18h9",
  top: "M5 4h14M12 20V9M7 14l5-5 5 5",
};

export const Icon = ({ name }) => html`
  <svg class="icon icon-${name}" viewBox="0 0 24 24" aria-hidden="true"><path d=${ICONS[name]} /></svg>
`;

/** With `isNamed`, its label is also written out where there is room. */
export const IconButton = ({ icon, label, isNamed, ...rest }) => html`
  <button type="button" class="quiet" aria-label=${label} title=${label} ...${rest}>
    <${Icon} name=${icon} />${isNamed && html`<span class="wide">${label}</span>`}
  </button>
`;

export const Notice = ({ tone = "warning", children }) => html`
  <div class="notice is-${tone}">${tone !== "plain" && html`<${Icon} name="alert" />`}<div>${children}</div></div>
`;

export const Problem = ({ error, children }) =>
  error && html`<p class="problem" role="alert"><${Icon} name="alert" /><span>${error.message} ${children}</span></p>`;

export const Empty = ({ icon, title, children }) => html`
  <div class="empty">
    <span class="emblem"><${Icon} name=${icon} /></span>
    <h2>${title}</h2>
    ${children}
  </div>
`;

export const Labels = ({ labels }) =>
  labels.length > 0 && html`<span class="labels">${labels.map((label) => html`<span>${label}</span>`)}</span>`;

const STATES = { held: "Needs you", running: "Working", stopping: "Stopping", idle: "Idle", closed: "Closed" };
const FAILURES = { failed: "Failed", limit: "Hit a limit" };

export function State({ state, isHeld, failure }) {
  const shown = isHeld ? "held" : (failure ?? state);
  return html`<span class="state is-${shown}">${STATES[shown] ?? FAILURES[shown]}</span>`;
}

/** A view's top bar. On a phone it leads back to the list. */
export const Bar = ({ title, about, children }) => html`
  <header class="bar">
    <a class="button quiet back" href="#/" aria-label="All sessions"><${Icon} name="back" /></a>
    <div class="titles">
      <h1 tabindex="-1">${title}</h1>
      ${about && html`<p class="facts">${about}</p>`}
    </div>
    ${children}
  </header>
`;
