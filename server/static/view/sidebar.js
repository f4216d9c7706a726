// The list of saved conversations, their export and import, and the warning when they cannot be saved.

import { byId, count, element, setText } from "../common.js";
import { exportFile, importFile, library, list, remove } from "../storage/library.js";
import { iconButton } from "./controls.js";
import { notify } from "./notice.js";

const [sidebar, saved, unsaved, importer] = ["sidebar", "saved", "unsaved", "importer"].map(byId);
let drawn = "";

const close = () => sidebar.hidePopover();

export async function showSidebar() {
  const headers = await list();
  showFailure(library.failure);
  const wanted = JSON.stringify([location.hash, headers.map(({ id, title }) => [id, title])]);
  if (wanted === drawn) return;
  drawn = wanted;
  saved.replaceChildren(...headers.map(row));
}

function row({ id, title }) {
  const link = Object.assign(element("a", "", title), { href: `#${id}`, title, onclick: close });
  if (link.hash === location.hash) link.ariaCurrent = "page";
  return element(
    "li",
    "",
    link,
    iconButton(`Delete “${title}”`, () => discard(id, title), "delete"),
  );
}

async function discard(id, title) {
  if (!confirm(`Delete “${title}” for good?`)) return;
  await remove(id).catch((error) => notify(`The conversation could not be deleted: ${error.message}`));
  if (location.hash === `#${id}`) location.replace("#");
}

function showFailure(error) {
  const causes = {
    QuotaExceededError: "The browser's storage is full. Delete some conversations to make room.",
    VersionError: "A newer Lanewise has used this browser. Its conversations are kept, and need that release.",
  };
  const cause = causes[error?.name] ?? "The browser does not let this page use its storage.";
  unsaved.hidden = !error;
  setText(
    unsaved.firstElementChild,
    error ? `Not saved. ${cause} Export what you need before you close this tab.` : "",
  );
}

async function download() {
  const href = URL.createObjectURL(new Blob([await exportFile()], { type: "application/json" }));
  const name = `lanewise-conversations-${new Date().toISOString().slice(0, 10)}.json`;
  Object.assign(element("a", ""), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function upload() {
  const [file] = importer.files;
  close();
  try {
    notify(`Imported ${count(await importFile(await file.text()), "conversation")}.`);
  } catch (error) {
    const cause = error instanceof SyntaxError ? "it is not JSON" : error.message || error.name;
    notify(`${file.name} was not imported: ${cause}.`);
  }
  importer.value = "";
}

library.addEventListener("change", showSidebar);
for (const node of document.querySelectorAll(".export")) node.addEventListener("click", download);
byId("import").addEventListener("click", () => importer.click());
importer.addEventListener("change", upload);
