// The fields above the list, and the query that they send to the server.

import { html } from "./ui.js";

const STATES = {
  All: {},
  "Needs you": { held: true },
  Working: { state: "running", held: false },
  Failed: { failed: true },
  Idle: { state: "idle", failed: false },
  Closed: { state: "closed" },
};
const ORDERS = { Newest: {}, "Latest active": { order: "activity" }, Costliest: { order: "cost" } };

export const NO_SEARCH = { text: "", state: "All", order: "Newest" };

/** A word with `=` is a label, and quotes let it have spaces. A label that is still being typed is left out. */
export function queryOf({ text, state, order }) {
  const words = (text.match(/(?:"[^"]*"?|\S)+/g) ?? []).map((word) => word.replaceAll('"', ""));
  const plain = words.filter((word) => !word.includes("=")).join(" ");
  return new URLSearchParams([
    ...Object.entries({ ...STATES[state], ...ORDERS[order], ...(plain && { text: plain }) }),
    ...words.filter((word) => /^[^=]+=./.test(word)).map((label) => ["label", label]),
  ]);
}

const asTyped = (label) => label.map((part) => (/\s/.test(part) ? `"${part}"` : part)).join("=");

/** The labels of `summaries` are offered as the person types. */
export function Search({ search, setSearch, summaries = [] }) {
  const labels = new Set(summaries.flatMap((summary) => Object.entries(summary.labels).map(asTyped)));
  const field = (name) => ({
    value: search[name],
    onInput: (event) => setSearch({ ...search, [name]: event.target.value }),
  });
  const options = (values) => values.map((value) => html`<option key=${value} value=${value}>${value}</option>`);
  return html`
    <search>
      <input type="search" list="labels" placeholder="Title, name or label=value" aria-label="Search sessions"
        autocapitalize="off" autocomplete="off" ...${field("text")} />
      <datalist id="labels">${options([...labels].sort())}</datalist>
      <select aria-label="State" ...${field("state")}>${options(Object.keys(STATES))}</select>
      <select aria-label="Order" ...${field("order")}>${options(Object.keys(ORDERS))}</select>
    </search>
  `;
}
