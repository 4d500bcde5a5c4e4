// The dialog that forks a session, rewinds it, or brings back what a rewind has set aside. To the log, each is a fork.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { at, control, explainName, post, randomId } from "./api.js";
import { linkTo } from "./format.js";
import { useAction } from "./hooks.js";
import { Problem, html } from "./ui.js";

const WAYS = {
  fork: {
    title: "Fork from here",
    choice: "Go on in a new session",
    effect: "A new session goes on from here, and this one stays as it is. Files and other effects are not undone.",
    button: "Create fork",
  },
  rewind: {
    title: "Rewind to here",
    choice: "Rewind this session",
    effect:
      "Work under way stops, and the agent forgets all that came after this reply. You can bring that back later. " +
      "Files and other effects are not undone.",
    button: "Rewind",
  },
  bringBack: {
    title: "Bring back the conversation",
    effect:
      "The conversation becomes what it was before. Work under way stops, and what came since is set aside in turn. " +
      "Files are not changed: if an undo took them back, use “dawam redo” instead.",
    button: "Bring back",
  },
};

/** `seq` is the last item to keep. */
export function Fork({ session, seq, isAtEnd, bringsBack, onRewound, close }) {
  const dialog = useRef(),
    action = useAction();
  const [way, setWay] = useState(bringsBack ? "bringBack" : "fork");
  const [name, setName] = useState(() => `${session}-fork-${randomId(2)}`);
  useLayoutEffect(() => dialog.current.showModal(), []);
  async function asNew() {
    await post(at(session, "forks"), { at: seq, new: name.trim() }).catch(explainName);
    location.hash = linkTo(name.trim());
  }
  async function inPlace() {
    // Without `keep_settings`, a rewind would also lift every restriction that was set since.
    await control(session, { action: "fork", at: seq, keep_settings: true });
    dialog.current?.close();
    onRewound();
  }
  function submit(event) {
    event.preventDefault();
    if (action.state !== "busy") action.run(way === "fork" ? asNew : inPlace);
  }
  const choice = (one) => html`
    <label>
      <input type="radio" name="way" checked=${way === one} onChange=${() => setWay(one)} />${WAYS[one].choice}
    </label>
  `;
  return html`
    <dialog ref=${dialog} onClose=${close} aria-labelledby="fork-title">
      <form onSubmit=${submit}>
        <h2 id="fork-title">${WAYS[way].title}</h2>
        ${!isAtEnd && !bringsBack && html`<fieldset class="ways">${["fork", "rewind"].map(choice)}</fieldset>`}
        <p>${WAYS[way].effect}</p>
        ${way === "fork" && html`
          <label>
            Name of the new session
            <input required value=${name} onInput=${(event) => setName(event.target.value)} />
          </label>
        `}
        <${Problem} error=${action.error} />
        <fieldset class="choices" disabled=${action.state === "busy"}>
          <button class="primary">${WAYS[way].button}</button>
          <button type="button" autofocus=${bringsBack} onClick=${() => dialog.current.close()}>Cancel</button>
        </fieldset>
      </form>
    </dialog>
  `;
}
