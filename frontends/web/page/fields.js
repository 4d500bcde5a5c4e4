// The fields in which an approver changes a call's arguments. What they show is what is sent.
//
// `edits` has a `{ name, text, isRemoved }` for each argument that the person has touched.

import { parse } from "./api.js";
import { asText, fromVisible, spellHidden, visible } from "./format.js";
import { html } from "./ui.js";

const unedited = (value) => visible(asText(value));

const fieldsOf = (given, edits) =>
  Object.keys(given).map((name) => edits.find((one) => one.name === name) ?? { name, text: unedited(given[name]) });

export function Fields({ given, edits, setEdits, disabled }) {
  const set = (field) => setEdits([...edits.filter((one) => one.name !== field.name), field]);
  return html`
    <fieldset class="fields" disabled=${disabled}>
      ${fieldsOf(given, edits).map((field) => html`<${Field} field=${field} set=${set} />`)}
    </fieldset>
  `;
}

function Field({ field, set }) {
  const { name, text, isRemoved } = field;
  return html`
    <div class=${isRemoved ? "is-removed" : ""}>
      <label>
        <span>${visible(name)}</span>
        <textarea rows=${text.split("\n").length} spellcheck=${false} autocapitalize="off" value=${text}
          disabled=${isRemoved} onInput=${({ target }) => set({ name, text: spellTyped(target) })} />
      </label>
      <button type="button" class="quiet" onClick=${() => set({ ...field, isRemoved: !isRemoved })}>
        ${isRemoved ? "Restore" : "Remove"}<span class="spoken"> ${visible(name)}</span>
      </button>
    </div>
  `;
}

/** Pasted text may hold hidden characters too. Returns the text that the box is left with. */
function spellTyped(box) {
  const spelt = spellHidden(box.value);
  if (spelt !== box.value) {
    const caret = spellHidden(box.value.slice(0, box.selectionEnd)).length;
    box.value = spelt;
    box.setSelectionRange(caret, caret);
  }
  return spelt;
}

/** The `approve` control's fields for the edits. Removing an argument needs `replace`, with all the remaining ones. */
export function changesIn(given, edits) {
  const fields = fieldsOf(given, edits),
    kept = fields.filter((field) => !field.isRemoved),
    edited = kept.filter((field) => field.text !== unedited(given[field.name]));
  const valuesOf = (some) => Object.fromEntries(some.map((field) => [field.name, valueOf(field, given)]));
  if (kept.length < fields.length) return { replace: true, arguments: valuesOf(kept) };
  return edited.length ? { arguments: valuesOf(edited) } : {};
}

/** Text stays text, and any other value is read as JSON. */
function valueOf({ name, text }, given) {
  try {
    return typeof given[name] === "string" ? fromVisible(text) : parse(fromVisible(text));
  } catch {
    const wanted = typeof given[name] === "number" ? "a number, such as 12.5" : "written as JSON";
    throw Error(`${visible(name)} must be ${wanted}. To leave it out, press Remove.`);
  }
}
