// A unified diff. Each changed line marks the part in which it differs, and shows white space that would not be seen.

import { count, visible } from "./format.js";
import { html } from "./ui.js";

export function Diff({ lines, most }) {
  const shown = lines.slice(0, most),
    partners = partnersIn(shown);
  let before, after;
  const rows = shown.map((line, index) => {
    const hunk = line.match(/^@@ -(\d+)\S* \+(\d+)/);
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    if (hunk) return index > 0 && gap("⋯");
    const changed = () => html`<span>${line[0]}${marked(line, partners.get(index))}</span>`;
    if (line[0] === "+") return html`<ins><i /><i>${after++}</i>${changed()}</ins>`;
    if (line[0] === "-") return html`<del><i>${before++}</i><i />${changed()}</del>`;
    if (line && line[0] !== " ") return gap(visible(line));
    return html`<div><i>${before++}</i><i>${after++}</i><span>${visible(line)}</span></div>`;
  });
  return html`<div class="diff">${rows}${lines.length > most && gap(count(lines.length - most, "more line"))}</div>`;
}

const gap = (text) => html`<div class="gap"><i /><i /><span>${text}</span></div>`;
const squeezed = (line) => line.slice(1).replace(/[ \t]/g, "");
const withBlanks = (text) => text.replaceAll(" ", "·").replaceAll("\t", "→");

/** Pairs each changed line, by index, with a line that differs only in white space, or else the one in its place. */
function partnersIn(lines) {
  const partners = new Map();
  const signs = lines.map((line) => line[0] ?? " ").join("");
  for (const { index: start, 1: removed, 2: added } of signs.matchAll(/(-+)(\+*)/g)) {
    const middle = start + removed.length,
      sides = [lines.slice(start, middle), lines.slice(middle, middle + added.length)];
    sides.forEach((side, which) => {
      const others = sides[1 - which],
        alike = new Map(others.map((line) => [squeezed(line), line]));
      side.forEach((line, place) => {
        partners.set((which ? middle : start) + place, alike.get(squeezed(line)) ?? others[place]);
      });
    });
  }
  return partners;
}

function marked(line, partner) {
  if (partner === undefined) return withEndBlanks(line.slice(1));
  const [own, other] = [[...line.slice(1)], [...partner.slice(1)]],
    shorter = Math.min(own.length, other.length);
  let start = 0,
    end = 0;
  while (start < shorter && own[start] === other[start]) start++;
  while (end < shorter - start && own.at(-1 - end) === other.at(-1 - end)) end++;
  const part = (from, to) => own.slice(from, to).join("");
  const changed = visible(part(start, own.length - end));
  const blanks = squeezed(line) === squeezed(partner) ? /[ \t]+/g : /^[ \t]+|(?<![ \t])[ \t]+$/g;
  const spelt = changed.replace(blanks, withBlanks);
  return [visible(part(0, start)), spelt && html`<mark>${spelt}</mark>`, visible(part(own.length - end))];
}

/** Text with the spaces and tabs at the end of each line drawn. */
export const withEndBlanks = (text) =>
  visible(text)
    .split(/(?<![ \t])([ \t]+)$/m)
    .map((part, index) => (index % 2 ? html`<mark>${withBlanks(part)}</mark>` : part));
