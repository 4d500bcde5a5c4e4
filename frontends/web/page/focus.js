// Keeps the keyboard's place while a card is decided, and once it has gone. It never moves to a button: see `guard.js`.

import { useLayoutEffect, useRef } from "preact/hooks";

/** A disabled control loses the focus, so the card holds it while `isLocked`. Returns the card's props. */
export function useCardFocus(isLocked) {
  const ref = useRef(),
    field = useRef();
  useLayoutEffect(() => {
    const card = ref.current,
      focused = document.activeElement;
    if (isLocked && card.contains(focused)) {
      field.current = focused.matches("input, textarea") ? focused : null;
      card.focus({ preventScroll: true });
    } else if (!isLocked && focused === card) field.current?.focus();
  }, [isLocked]);
  useLayoutEffect(() => {
    const card = ref.current;
    return () => {
      // The card itself has the focus only after a decision, and shows that only if it was made by keyboard.
      const wasByKeyboard = card.matches(":focus-visible"),
        place = cards().indexOf(card);
      if (card.contains(document.activeElement)) queueMicrotask(() => moveOn(place, wasByKeyboard));
    };
  }, []);
  return { ref, tabindex: -1 };
}

const cards = () => [...document.querySelectorAll(".request")];

function moveOn(place, wasByKeyboard) {
  if (document.activeElement !== document.body) return;
  // In a message box that has text, a second Enter would send it.
  const emptyBox = wasByKeyboard && document.querySelector(".dock textarea:placeholder-shown");
  const next = cards()[place] ?? cards().at(-1) ?? (emptyBox || document.querySelector("main h1"));
  next?.focus({ preventScroll: !wasByKeyboard });
}
