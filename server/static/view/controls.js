// Buttons, and the keys of a box for a message.

import { element, shape } from "../common.js";

const COPIED_MS = 1500;

export const icon = (name) =>
  shape("svg", { class: "icon", "aria-hidden": true }, shape("use", { href: `#icon-${name}` }));

/** A double click acts once, unless the button has `data-repeats`: the first click may put another under the second. */
export function button(label, action, iconName) {
  const node = element("button", "", ...(iconName ? [icon(iconName)] : []), label);
  node.type = "button";
  node.addEventListener("click", ({ detail: clicks }) => {
    if (node.ariaDisabled !== "true" && (clicks < 2 || "repeats" in node.dataset)) action(node);
  });
  return node;
}

export function iconButton(label, action, iconName) {
  return Object.assign(button("", action, iconName), { className: "square", title: label, ariaLabel: label });
}

/** Unlike `disabled`, this leaves the keyboard's focus where it is. */
export function setEnabled(node, enabled) {
  node.ariaDisabled = String(!enabled);
}

/** Copies a text, and has the button say so for a moment. */
export async function copy(text, node) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Plain HTTP, as from a phone, has only the older way.
    const box = document.body.appendChild(element("textarea", "unseen", text));
    box.select();
    document.execCommand("copy");
    box.remove();
    node.focus({ preventScroll: true });
  }
  node.dataset.copied = "";
  setTimeout(() => delete node.dataset.copied, COPIED_MS);
}

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

/** Enter sends, but for a touch keyboard, which has no Shift+Enter to break a line with. */
export function sendOnEnter(box, send) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (isTouch() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    send();
  });
}
