// The system prompt and sampling. They belong to a conversation, and a new one starts with the latest that were saved.

import { byId } from "../common.js";
import { readSettings } from "../storage/format.js";
import { remembered } from "../storage/remembered.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.elements].filter((field) => field.name);
const latest = remembered("localStorage", "lanewise.settings");

export const latestSettings = () => readSettings(latest.get());

/** An empty field leaves the choice to the server. */
function entered() {
  const valueOf = (field) =>
    ({ number: field.valueAsNumber, "select-one": field.value === "true" })[field.type] ?? field.value;
  return Object.fromEntries(fields.filter((field) => field.value.trim()).map((field) => [field.name, valueOf(field)]));
}

export function editSettings(conversation) {
  for (const field of fields) field.value = conversation.header.settings[field.name] ?? "";
  form.onsubmit = () => {
    latest.set(entered());
    conversation.set({ settings: entered() });
  };
  dialog.showModal();
}

byId("cancel-settings").addEventListener("click", () => dialog.close());
