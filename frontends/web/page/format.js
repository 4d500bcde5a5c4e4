// Numbers, times and other people's text, as the page writes them.

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function cost(dollars) {
  if (dollars == null) return "cost unknown";
  return dollars > 0 && dollars < 0.005 ? "<$0.01" : `$${dollars.toFixed(2)}`;
}

export function duration(seconds) {
  const whole = Math.floor(seconds),
    minutes = Math.floor(whole / 60),
    hours = Math.floor(minutes / 60);
  if (seconds < 10) return `${Math.max(seconds, 0).toFixed(1)}s`;
  if (seconds < 60) return `${whole}s`;
  if (hours < 1) return `${minutes}m ${whole % 60}s`;
  return hours < 48 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d`;
}

export function size(bytes) {
  if (bytes < 2 ** 10) return `${bytes} B`;
  return bytes < 2 ** 20 ? `${Math.round(bytes / 2 ** 10)} KiB` : `${Number((bytes / 2 ** 20).toFixed(1))} MiB`;
}

export const moment = (at) => new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function ago(at) {
  const minutes = Math.floor((Date.now() / 1000 - at) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

/** Characters that reorder text, draw nothing, or pass for a space. */
const HIDDEN = /(?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800\ufffc]/gu;
const SPELT = /⟨U\+((?:10|[0-9A-F])?[0-9A-F]{4})⟩/g;
const spell = (one) => `⟨U+${one.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`;

export const spellHidden = (text) => text.replace(HIDDEN, spell);

/** Spells out hidden characters for an approver. Text that imitates such a spelling has its bracket spelled out. */
export const visible = (text) => spellHidden(text.replace(SPELT, (found) => spell(found) + found.slice(1)));

export const fromVisible = (text) => text.replace(SPELT, (_, code) => String.fromCodePoint(parseInt(code, 16)));

/** A call's arguments in one short line. */
export function gist({ tool, arguments: given }) {
  const main = given.command ?? given.path ?? given.task ?? given.question;
  const pairs = () => Object.entries(given).map(([name, value]) => `${name}: ${asText(value)}`);
  const mark = tool === "Bash" && given.unsandboxed ? "(unsandboxed) " : "";
  return mark + visible(asText(main ?? pairs().join(", ")).slice(0, 200)).replace(/\s+/g, " ");
}

/** A subagent goes by its own name, if it has one. */
export const nameOf = ({ tool, arguments: { agent } }) => visible(tool === "Agent" && agent ? asText(agent) : tool);

export const labelsOf = (summary) => Object.entries(summary.labels).map(([key, value]) => visible(`${key}=${value}`));

export const linkTo = (session) => `#/sessions/${encodeURIComponent(session)}`;
