// Keeps a scrolling box at its end as it grows, until the person scrolls up or opens something in it.

import { useLayoutEffect, useRef, useState } from "preact/hooks";

const NEAR_END_PX = 40;

/** `box` has the box's own properties. It must have one child, which holds all the rest. */
export function useEnd() {
  const ref = useRef(),
    place = useRef({ sticks: true, top: 0, fromEnd: null }).current;
  const [, redraw] = useState();
  const distance = () => ref.current.scrollHeight - ref.current.scrollTop - ref.current.clientHeight;
  function stick(sticks) {
    if (sticks !== place.sticks) redraw({});
    place.sticks = sticks;
  }
  function settle() {
    if (distance() < 1 && ref.current.clientHeight) stick(true);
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
    if (place.fromEnd !== null) ref.current.scrollTop = ref.current.scrollHeight - place.fromEnd;
    place.fromEnd = null;
  });
  function onScroll() {
    if (ref.current.scrollTop < place.top) stick(distance() < 2);
    else if (distance() < NEAR_END_PX) stick(true);
    place.top = ref.current.scrollTop;
  }
  return {
    isAtEnd: place.sticks,
    box: { ref, onScroll, onClick: (event) => event.target.closest("[aria-expanded]") && stick(false) },
    toEnd: () => (stick(true), settle()),
    focus(selector) {
      stick(false);
      requestAnimationFrame(() => {
        ref.current.querySelector(selector)?.focus();
        settle();
      });
    },
    keepPlace() {
      Object.assign(place, { sticks: false, fromEnd: ref.current.scrollHeight - ref.current.scrollTop });
      redraw({});
    },
  };
}
