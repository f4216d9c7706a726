// The turns of the open conversation. A turn keeps its view, and a view changes only what it must.

import { byId, setText } from "../common.js";
import { follow, toEnd } from "./follow.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";

const FRAME_MS = 40;
const REST = 3; // times as long as a drawing took, so that a long reply leaves the page time for its reader

const [list, system] = ["turns", "system"].map(byId);
const views = new WeakMap(); // by turn
let conversation = null;
let timer = null;
let restUntil = 0;

export function showTranscript(opened) {
  conversation?.removeEventListener("change", noteChange);
  conversation = opened;
  conversation.addEventListener("change", noteChange);
  draw();
  toEnd();
}

function noteChange({ detail: turn }) {
  const isLast = turn === conversation.path.at(-1);
  if (turn && turn === conversation.running?.turn && views.has(turn)) {
    timer ??= setTimeout(() => follow(draw, isLast), restUntil - performance.now());
  } else {
    const isNew = turn?.end === null && !views.has(turn) && conversation.header.leaf === turn.id;
    follow(draw, isLast);
    if (isNew) toEnd();
  }
}

function viewOf(turn) {
  if (!views.has(turn)) views.set(turn, new (turn.role === "user" ? QuestionView : ReplyView)(conversation, turn));
  return views.get(turn);
}

function draw() {
  clearTimeout(timer);
  timer = null;
  const start = performance.now();
  const { system: prompt = "" } = conversation.header.settings;
  system.hidden = !prompt;
  setText(system.lastElementChild, prompt);

  const shown = conversation.path.map(viewOf);
  for (const view of shown) view.update();
  place(shown.map((view) => view.node));
  restUntil = performance.now() + Math.max(FRAME_MS, REST * (performance.now() - start));
}

/** Replaces the nodes from the first that differs. The keyboard's focus goes on to the turn that takes its place. */
function place(nodes) {
  const present = [...list.children];
  const focused = document.activeElement;
  let same = 0;
  while (same < nodes.length && nodes[same] === present[same]) same++;
  for (const node of present.slice(same)) node.remove();
  list.append(...nodes.slice(same));
  if (focused.isConnected) return;
  const arrows = nodes[same]?.querySelectorAll(".versions:not([hidden]) button") ?? [];
  const heir = [...arrows].find((arrow) => arrow.ariaLabel === focused.ariaLabel);
  (heir ?? byId("scroller")).focus({ preventScroll: true });
}
