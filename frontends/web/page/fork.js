// The dialog that forks a session, as a new one or in place.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { at, control, explainName, post, randomId } from "./api.js";
import { linkTo } from "./format.js";
import { useAction } from "./hooks.js";
import { Problem, html } from "./ui.js";

export function Fork({ session, seq, isAtEnd, close }) {
  const dialog = useRef(),
    action = useAction();
  const [name, setName] = useState(() => `${session}-fork-${randomId(2)}`);
  useLayoutEffect(() => dialog.current.showModal(), []);
  function asNew(event) {
    event.preventDefault();
    action.run(async () => {
      await post(at(session, "forks"), { at: seq, new: name.trim() }).catch(explainName);
      location.hash = linkTo(name.trim());
    });
  }
  const inPlace = () => action.run(() => control(session, { action: "fork", at: seq }).then(close));
  return html`
    <dialog ref=${dialog} onClose=${close} aria-labelledby="fork-title">
      <form onSubmit=${asNew}>
        <h2 id="fork-title">Fork from here</h2>
        <p>A new session goes on from here, and this one stays as it is. Files and other effects are not undone.</p>
        <label>
          Name of the new session
          <input required value=${name} onInput=${(event) => setName(event.target.value)} />
        </label>
        <${Problem} error=${action.error} />
        <fieldset class="choices" disabled=${action.state === "busy"}>
          <button class="primary">Create fork</button>
          <button type="button" onClick=${() => dialog.current.close()}>Cancel</button>
          ${!isAtEnd && html`
            <button type="button" class="quiet always" title="Stops the work under way, and sets aside what came later"
              onClick=${inPlace}>Rewind this session instead</button>
          `}
        </fieldset>
      </form>
    </dialog>
  `;
}
