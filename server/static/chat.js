// The page's start. The address names the open conversation, so reloading, going back and a second tab all work.

import { byId, count } from "./common.js";
import { watchServer } from "./status.js";
import { create, find } from "./storage/library.js";
import { composeFor } from "./view/composer.js";
import "./view/lanes.js";
import { notify } from "./view/notice.js";
import { editSettings, latestSettings } from "./view/settings.js";
import { showSidebar } from "./view/sidebar.js";
import { showTranscript } from "./view/transcript.js";

let current = null;

function show(conversation) {
  current?.removeEventListener("change", showName);
  current = conversation;
  current.addEventListener("change", showName);
  showName();
  showTranscript(current);
  composeFor(current);
  showSidebar();
}

/** A conversation gets its address and its title with its first message. */
function showName() {
  const hash = current.turns.size ? `#${current.id}` : "";
  if (location.hash !== hash) history.replaceState(null, "", hash || location.pathname);
  document.title = current.header.title ? `${current.header.title} · Lanewise` : "Lanewise";
}

async function openAddress() {
  current?.removeEventListener("change", showName);
  const { hash } = location;
  notify("");
  const found =
    hash &&
    (await find(hash.slice(1)).catch((error) => notify(`That conversation cannot be opened: ${error.message}.`)));
  if (hash !== location.hash) return; // the user has moved on
  if (found?.damaged)
    notify(`${count(found.damaged, "damaged turn")} cannot be shown. An export has all that is left.`);
  show(found?.conversation ?? create(latestSettings()));
}

addEventListener("hashchange", openAddress);
for (const node of document.querySelectorAll(".new-chat")) {
  node.addEventListener("click", () => {
    byId("sidebar").hidePopover();
    if (location.hash) history.pushState(null, "", location.pathname);
    openAddress();
  });
}
byId("open-settings").addEventListener("click", () => editSettings(current));

await openAddress();
watchServer();
