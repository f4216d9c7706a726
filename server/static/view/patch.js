// Makes a node like another with the least change, so that a selection or a scrolled block outlives a reply's growth.

export function patchChildren(node, wanted) {
  const [present, coming] = [[...node.childNodes], [...wanted.childNodes]];
  for (const [index, child] of coming.entries()) {
    if (present[index]) patch(present[index], child);
    else node.append(child);
  }
  for (const child of present.slice(coming.length)) child.remove();
}

function patch(node, wanted) {
  if (node instanceof Text && wanted instanceof Text) patchText(node, wanted.data);
  else if (isAlike(node, wanted)) patchChildren(node, wanted);
  else node.replaceWith(wanted);
}

/** It may have more attributes, as a button does while it says that it has copied. */
const isAlike = (node, wanted) =>
  node.nodeName === wanted.nodeName &&
  [...wanted.attributes].every(({ name, value }) => node.getAttribute(name) === value);

/** Setting a text's data would end a selection in it. Replacing only its changed end does not. */
function patchText(node, text) {
  const { data } = node;
  if (data === text) return;
  let same = 0;
  while (same < data.length && data[same] === text[same]) same++;
  node.replaceData(same, data.length - same, text.slice(same));
}
