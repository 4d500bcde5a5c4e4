// Keeps a press that was meant for something else from deciding a call.
//
// Many things can move a button under a finger: a form opens, a card comes or goes, a diff arrives, a dialog closes.
// Instead of listing those causes, this module tracks where each deciding button is on the screen:
//
// 1. A tap or click counts if the button had been in its place for SETTLING_MS when the press began, and has not moved
//    since. Scrolling does not count as moving, since the person does it.
// 2. It does not count within SETTLING_MS of a press at the same spot that decided nothing. That is a double tap.
// 3. The page never moves the focus to such a button. In a card, a held key does nothing, and neither does a second
//    Enter after the first has moved the focus.

import { useLayoutEffect, useRef } from "preact/hooks";
import { html } from "./ui.js";

export const SETTLING_MS = 600;
const NEAR_PX = 24;
const SLACK_PX = 2;

/** Each deciding button, with where it was last seen and since when. */
const watched = new Map();
let isWatching = false;
let strayPress = null;
let soundPress = null;
let lastKey = null;

/** A form's submit button that decides a call. It looks disabled while a tap would not count. */
export function DecidingButton({ children, ...rest }) {
  const ref = useRef();
  useLayoutEffect(() => {
    const button = ref.current;
    watched.set(button, { ...placeOf(button), since: performance.now() });
    button.ariaDisabled = "true";
    if (!isWatching) watch();
    return () => watched.delete(button);
  }, []);
  function onClick(event) {
    // A click from the keyboard or a screen reader goes to a chosen button, and so cannot hit the wrong one.
    if (event.detail === 0) return;
    if (soundPress?.button !== ref.current || !isAtRest(ref.current, soundPress.at)) event.preventDefault();
  }
  return html`<button ref=${ref} onClick=${onClick} ...${rest}>${children}</button>`;
}

/** Checks the buttons after each paint, since the conversation scrolls to its end between layout and paint. */
function watch() {
  isWatching = watched.size > 0;
  for (const button of watched.keys()) {
    const wanted = isAtRest(button, performance.now()) ? null : "true";
    if (button.ariaDisabled !== wanted) button.ariaDisabled = wanted;
  }
  if (isWatching) requestAnimationFrame(() => setTimeout(watch));
}

function placeOf(button) {
  const box = button.getBoundingClientRect(),
    scroller = button.closest(".scroller");
  const layout = [box.left, box.width, box.top + scroller.scrollTop, scroller.scrollHeight, scroller.clientHeight];
  return { box, layout };
}

function isAtRest(button, time) {
  const before = watched.get(button),
    { box, layout } = placeOf(button);
  const differs = (one, other) => Math.abs(one - other) > SLACK_PX;
  const hasMoved = ["left", "top", "width"].some((side) => differs(box[side], before.box[side]));
  if (hasMoved && layout.some((value, index) => differs(value, before.layout[index]))) before.since = performance.now();
  Object.assign(before, { box, layout });
  const pressedAt = strayPress && isNear(strayPress, box) ? strayPress.timeStamp : -Infinity;
  return time - Math.max(before.since, pressedAt) >= SETTLING_MS;
}

const isNear = ({ clientX: x, clientY: y }, { left, right, top, bottom }) =>
  x > left - NEAR_PX && x < right + NEAR_PX && y > top - NEAR_PX && y < bottom + NEAR_PX;

// An event's own time is when the person pressed, however late a busy page handles the event.
function onPointerDown({ target, timeStamp }) {
  const button = target.closest?.("button");
  const counts = watched.has(button) && !button.disabled && isAtRest(button, timeStamp);
  soundPress = counts ? { button, at: timeStamp } : null;
}

function onKeyDown(event) {
  const { key, target, timeStamp } = event;
  const presses = key === "Enter" || (key === " " && target.matches("button"));
  const isSecond = lastKey?.presses && lastKey.target !== target && timeStamp - lastKey.timeStamp < SETTLING_MS;
  if (presses && (event.repeat || isSecond) && target.closest(".request")) {
    event.preventDefault();
    event.stopPropagation();
    lastKey = { ...lastKey, timeStamp };
  } else lastKey = { presses, target, timeStamp };
}

addEventListener("pointerdown", onPointerDown, true);
addEventListener("pointerup", (event) => (strayPress = soundPress ? null : event), true);
addEventListener("keydown", onKeyDown, true);
