// Keeps a scrolling box at its end as it grows, until the person scrolls up, or opens or selects something in it.

import { useLayoutEffect, useRef, useState } from "preact/hooks";

const NEAR_END_PX = 40;

/** `box` has the box's own properties. It must have one child, which holds all the rest. */
export function useEnd() {
  const ref = useRef(),
    place = useRef({ sticks: true, top: 0, afterDrawing: null }).current;
  const [, redraw] = useState();
  const distance = () => ref.current.scrollHeight - ref.current.scrollTop - ref.current.clientHeight;
  function stick(sticks) {
    if (sticks !== place.sticks) redraw({});
    place.sticks = sticks;
  }
  function settle() {
    if (distance() < 1 && ref.current.clientHeight) stick(true);
    else if (showsSelection(ref.current)) stick(false);
    if (place.sticks) ref.current.scrollTop = ref.current.scrollHeight;
    place.top = ref.current.scrollTop;
  }
  useLayoutEffect(() => {
    const observer = new ResizeObserver(settle);
    observer.observe(ref.current);
    observer.observe(ref.current.firstElementChild);
    return () => observer.disconnect();
  }, []);
  useLayoutEffect(() => {
    if (!place.afterDrawing) return;
    place.afterDrawing(ref.current);
    place.afterDrawing = null;
    settle();
  });
  /** Draws the box again, which may add earlier rows, and then moves in it. */
  function leaveEnd(afterDrawing) {
    Object.assign(place, { sticks: false, afterDrawing });
    redraw({});
  }
  function onScroll() {
    if (ref.current.scrollTop < place.top) stick(distance() < 2);
    else if (ref.current.scrollTop > place.top && distance() < NEAR_END_PX) stick(true);
    place.top = ref.current.scrollTop;
  }
  return {
    isAtEnd: place.sticks,
    box: {
      ref,
      onScroll,
      onClick: (event) => event.target.closest("[aria-expanded]") && stick(false),
      // As rows leave the top, the browser would scroll up to keep the others in place, just as a person might.
      style: { overflowAnchor: place.sticks ? "none" : "auto" },
    },
    toEnd() {
      if (showsSelection(ref.current)) getSelection().removeAllRanges();
      stick(true);
      settle();
    },
    toStart: () => leaveEnd((box) => (box.scrollTop = 0)),
    focus: (selector) => leaveEnd((box) => box.querySelector(selector)?.focus()),
    keepPlace() {
      const fromEnd = ref.current.scrollHeight - ref.current.scrollTop;
      leaveEnd((box) => (box.scrollTop = box.scrollHeight - fromEnd));
    },
  };
}

function showsSelection(box) {
  const selection = getSelection();
  if (selection.isCollapsed || !box.contains(selection.anchorNode)) return false;
  return selection.getRangeAt(0).getBoundingClientRect().bottom > box.getBoundingClientRect().top;
}
