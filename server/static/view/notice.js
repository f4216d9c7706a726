// A line above the message box, for what belongs to no turn.

import { byId } from "../common.js";

const notice = byId("notice");

export function notify(text) {
  notice.hidden = !text;
  notice.firstElementChild.textContent = text;
}

notice.lastElementChild.addEventListener("click", () => notify(""));
