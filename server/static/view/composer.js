// The box for a new message, with its images. Send and Stop have places of their own, so no click means the other.

import { byId, element } from "../common.js";
import { ask } from "../conversation/replies.js";
import { server } from "../status.js";
import { remembered } from "../storage/remembered.js";
import { iconButton, isTouch, sendOnEnter, setEnabled } from "./controls.js";
import { imageUrl, thumbnail } from "./images.js";
import { notify } from "./notice.js";

const NO_IMAGES = "This model takes no images.";

const [box, send, stop, attach, picker] = ["message", "send", "stop", "attach", "picker"].map(byId);
const draft = remembered("sessionStorage", "lanewise.draft");
let conversation = null;
let images = [];
let reading = 0; // files that are not yet images

export function composeFor(opened) {
  conversation?.removeEventListener("change", update);
  conversation = opened;
  conversation.addEventListener("change", update);
  update();
  focusBox();
}

/** Not on a phone, whose keyboard would cover the conversation. */
const focusBox = () => isTouch() || box.focus();

const canSend = () => conversation && !conversation.running && !reading && (box.value.trim() || images.length);

function update() {
  if (!conversation?.running && document.activeElement === stop) focusBox();
  stop.hidden = !conversation?.running;
  setEnabled(send, canSend());
}

function setDraft(text) {
  box.value = text;
  draft.set(text);
  update();
}

function setImages(urls) {
  images = urls;
  const attachments = urls.map((url, index) => {
    const remove = iconButton(`Remove image ${index + 1}`, () => setImages(images.toSpliced(index, 1)), "close");
    return element("li", "", thumbnail(url, index), remove);
  });
  byId("attachments").replaceChildren(...attachments);
  update();
  focusBox();
}

function submit() {
  if (!canSend()) return;
  notify("");
  ask(conversation, conversation.path.at(-1)?.id ?? null, { text: box.value, images });
  setDraft("");
  setImages([]);
}

async function addFiles(files) {
  notify(server.takesImages ? "" : NO_IMAGES);
  if (!server.takesImages) return;
  reading++;
  for (const file of files) {
    await imageUrl(file).then(
      (url) => setImages([...images, url]),
      () => notify(`${file.name} is not an image that this browser can read. Try a PNG or a JPEG.`),
    );
  }
  reading--;
  update();
}

setDraft(String(draft.get() ?? box.value));
box.addEventListener("input", () => {
  draft.set(box.value);
  update();
});
sendOnEnter(box, submit);
send.addEventListener("click", submit);
stop.addEventListener("click", () => conversation.running?.stop());
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || event.defaultPrevented) return;
  if (!document.querySelector("dialog[open], :popover-open")) conversation?.running?.stop();
});

box.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Cells from a spreadsheet bring a picture of themselves, but their text is what was meant.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  addFiles([...files]);
});
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") addFiles([...event.dataTransfer.files]);
  });
}
attach.addEventListener("click", () => (server.takesImages ? picker.click() : notify(NO_IMAGES)));
picker.addEventListener("change", () => {
  addFiles([...picker.files]);
  picker.value = "";
});
server.addEventListener("state", () => {
  setEnabled(attach, server.takesImages);
  attach.title = server.takesImages ? "Add an image, or paste one" : NO_IMAGES;
});
