// The user's conversations: those that are open in this tab, kept in step with the database and with other tabs.
// What cannot be saved stays here, and is tried again at the next edit.

import { Conversation } from "../conversation/conversation.js";
import * as database from "./database.js";
import { isNewer, readFile, readHeader, readTurns, writeFile } from "./format.js";

const SAVE_MS = 500; // between saves of a reply that is being written

/** Emits "change" when the list may have changed. `failure` is why something is not saved, while that lasts. */
export const library = Object.assign(new EventTarget(), { failure: null });

const open = new Map(); // by id
const unsaved = new Map(); // each conversation's edited turns
const tabs = new BroadcastChannel("lanewise");
let timer = null;
let saving = Promise.resolve();

export const create = (settings) => track(Conversation.blank(settings));

/** A conversation by its id, and how many of its turns cannot be read. */
export async function find(id) {
  if (open.has(id)) return { conversation: open.get(id), damaged: 0 };
  const stored = await load(id);
  if (!stored) throw new Error("this browser does not have it");
  if (isNewer(stored.header)) throw new Error("it was saved by a newer Lanewise, and is kept as it is");
  const conversation = open.get(id) ?? track(new Conversation(stored.header, stored.turns));
  return { conversation, damaged: stored.damaged };
}

/** Every header, the latest first. */
export async function list() {
  const stored = await database.headers().catch((error) => {
    library.failure ??= error;
    return [];
  });
  const headers = withUnsaved(stored, (conversation) => [conversation.header]);
  return headers.map(readHeader).sort((a, b) => b.updated - a.updated);
}

export async function remove(id) {
  const conversation = open.get(id);
  conversation?.removeEventListener("edit", noteEdit);
  conversation?.running?.stop();
  open.delete(id);
  await saving;
  unsaved.delete(conversation);
  await database.remove(id);
  announce(id);
  await save(); // there may be room now
}

export async function exportFile() {
  await saving;
  const stored = await database.everything().catch(() => ({ conversations: [], turns: [] }));
  return writeFile({
    conversations: withUnsaved(stored.conversations, (conversation) => [conversation.header]),
    turns: withUnsaved(stored.turns, (conversation) => [...conversation.turns.values()]),
  });
}

/** Returns how many conversations the file holds. */
export async function importFile(json) {
  const file = readFile(json);
  await database.restore(file);
  for (const { id } of file.conversations) await refresh(id);
  announce(null);
  return file.conversations.length;
}

function withUnsaved(stored, recordsOf) {
  const records = [...stored, ...[...unsaved.keys()].flatMap(recordsOf)];
  return [...new Map(records.map((record) => [record.id, record])).values()];
}

async function load(id) {
  const { header, turns } = await database.load(id);
  const readable = readTurns(turns);
  return header && { header: readHeader(header), turns: readable, damaged: turns.length - readable.length };
}

function track(conversation) {
  open.set(conversation.id, conversation);
  conversation.addEventListener("edit", noteEdit);
  return conversation;
}

function noteEdit({ target: conversation, detail: turn }) {
  if (!conversation.turns.size) return;
  markUnsaved(conversation, turn ? [turn] : []);
  if (turn?.end === null) timer ??= setTimeout(save, SAVE_MS);
  else save();
}

function markUnsaved(conversation, turns) {
  unsaved.set(conversation, new Set([...(unsaved.get(conversation) ?? []), ...turns]));
}

/** One save runs at a time. */
function save() {
  clearTimeout(timer);
  timer = null;
  return (saving = saving.then(async () => {
    let failure = null;
    for (const [conversation, turns] of [...unsaved]) {
      try {
        await database.save(conversation, turns);
        if (unsaved.get(conversation) === turns) unsaved.delete(conversation); // or it was edited meanwhile
        tabs.postMessage(conversation.id);
      } catch (error) {
        failure = error;
      }
    }
    library.failure = failure;
    library.dispatchEvent(new Event("change"));
  }));
}

function announce(id) {
  tabs.postMessage(id);
  library.dispatchEvent(new Event("change"));
}

async function refresh(id) {
  const stored = open.has(id) && (await load(id));
  if (stored && !isNewer(stored.header)) open.get(id)?.merge(stored);
}

tabs.addEventListener("message", async ({ data: id }) => {
  await refresh(id);
  library.dispatchEvent(new Event("change"));
});

// A phone may end a tab that is out of view.
document.addEventListener("visibilitychange", () => unsaved.size && save());
addEventListener("beforeunload", (event) => library.failure && unsaved.size && event.preventDefault());
