// Keeps the end of the conversation in view. Only the reader ends that, by scrolling up; growth never does.

import { byId } from "../common.js";

const NEAR_PX = 32;
const UP_KEYS = ["ArrowUp", "PageUp", "Home"];

const [scroller, jump] = ["scroller", "jump"].map(byId);
let following = true;
let selecting = false; // text must hold still under a pressed mouse
let top = 0;

const gap = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

function noteScroll() {
  if (scroller.scrollTop < top) following = gap() <= 1; // as when the conversation has shrunk
  else if (scroller.scrollTop > top && gap() <= NEAR_PX) following = true;
  top = scroller.scrollTop;
  jump.hidden = following;
}

/** Makes a change, and if it is at the conversation's end, goes along with it. */
export function follow(change, atEnd = true) {
  noteScroll(); // its event may not have come yet
  change();
  if (following && atEnd && !selecting) scroller.scrollTop = scroller.scrollHeight;
  top = scroller.scrollTop;
}

export function toEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  top = scroller.scrollTop;
  following = jump.hidden = true;
}

/** A scroll up is animated, and going along with the reply would cancel it before it has moved. */
function letGo() {
  noteScroll();
  if (top > 0) following = jump.hidden = false;
}

scroller.addEventListener("scroll", noteScroll);
scroller.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && letGo(), { passive: true });
scroller.addEventListener("keydown", ({ key, target }) => target === scroller && UP_KEYS.includes(key) && letGo());
scroller.addEventListener("mousedown", ({ button }) => (selecting = button === 0));
for (const type of ["mouseup", "dragend", "blur"]) addEventListener(type, () => (selecting = false));
new ResizeObserver(() => following && toEnd()).observe(scroller); // the box below it grows, or a keyboard opens
jump.addEventListener("click", () => {
  toEnd();
  scroller.focus();
});
