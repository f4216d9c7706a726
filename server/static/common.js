// What every part of the page uses.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, so nothing that a user or the model wrote is ever parsed. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Writes only what has changed: a write ends a selection, and a screen reader hears each one. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Beside the page, which a proxy may have moved, and without any password that was typed into its address. */
export const route = (path) => new URL(path, location.origin + location.pathname);

export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });
export const percent = (part, whole) => `${number((100 * part) / whole)}%`;
export const count = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;
export const listed = (...facts) => facts.filter(Boolean).join(" · ");
