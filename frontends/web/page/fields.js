// The fields in which an approver changes a call's arguments. What they show is what is sent.

import { useState } from "preact/hooks";
import { parse } from "./api.js";
import { asText, fromVisible, spellHidden, visible } from "./format.js";
import { html } from "./ui.js";

export const Fields = ({ given, disabled }) => html`
  <fieldset class="fields" disabled=${disabled}>
    ${Object.entries(given).map(([name, value]) => html`<${Field} name=${name} value=${value} />`)}
  </fieldset>
`;

function Field({ name, value }) {
  const [isRemoved, setRemoved] = useState(false);
  const text = visible(asText(value));
  return html`
    <div class=${isRemoved ? "is-removed" : ""}>
      <label>
        <span>${visible(name)}</span>
        <textarea rows=${text.split("\n").length} spellcheck=${false} autocapitalize="off" data-name=${name}
          defaultValue=${text} disabled=${isRemoved} onInput=${spellTyped} />
      </label>
      <button type="button" class="quiet" onClick=${() => setRemoved(!isRemoved)}>
        ${isRemoved ? "Restore" : "Remove"}<span class="spoken"> ${visible(name)}</span>
      </button>
    </div>
  `;
}

/** Pasted text may hold hidden characters too. */
function spellTyped({ target: field }) {
  const spelt = spellHidden(field.value);
  if (spelt === field.value) return;
  const caret = spellHidden(field.value.slice(0, field.selectionEnd)).length;
  field.value = spelt;
  field.setSelectionRange(caret, caret);
}

/** The `approve` control's fields for a form. Removing an argument needs `replace`, with all the remaining ones. */
export function changesIn(form, given) {
  const fields = [...form.querySelectorAll("[data-name]")],
    kept = fields.filter((field) => !field.disabled),
    edited = kept.filter((field) => field.value !== field.defaultValue);
  const valuesOf = (some) => Object.fromEntries(some.map((field) => [field.dataset.name, valueOf(field, given)]));
  if (kept.length < fields.length) return { replace: true, arguments: valuesOf(kept) };
  return edited.length ? { arguments: valuesOf(edited) } : {};
}

/** Text stays text, and any other value is read as JSON. */
function valueOf({ dataset: { name }, value }, given) {
  try {
    return typeof given[name] === "string" ? fromVisible(value) : parse(fromVisible(value));
  } catch {
    const wanted = typeof given[name] === "number" ? "a number, such as 12.5" : "written as JSON";
    throw Error(`${visible(name)} must be ${wanted}. To leave it out, press Remove.`);
  }
}
