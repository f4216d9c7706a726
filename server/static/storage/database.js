// The browser's IndexedDB. A turn is a record of its own, so a tab writes only what it has changed.

import { openDB } from "../vendor/idb/index.js";

const STORES = ["conversations", "turns"];

let opened = null;

/** A connection that fails or ends is made again by the next call. */
async function connect() {
  opened ??= openDB("lanewise", 1, {
    upgrade(database) {
      database.createObjectStore("conversations", { keyPath: "id" });
      database.createObjectStore("turns", { keyPath: "id" }).createIndex("conversation", "conversation");
    },
    blocking(ours, theirs, event) {
      event.target.close(); // a newer release in another tab waits for this
      opened = null;
    },
    terminated: () => (opened = null),
  });
  return opened.catch((error) => {
    opened = null;
    throw error;
  });
}

/** All of the work is done, or none of it. */
async function transact(mode, work) {
  const transaction = (await connect()).transaction(STORES, mode);
  const [conversations, turns] = STORES.map((name) => transaction.objectStore(name));
  const [result] = await Promise.all([work({ conversations, turns }), transaction.done]);
  return result;
}

export const headers = () => transact("readonly", ({ conversations }) => conversations.getAll());

export const everything = () =>
  transact("readonly", async ({ conversations, turns }) => ({
    conversations: await conversations.getAll(),
    turns: await turns.getAll(),
  }));

export const load = (id) =>
  transact("readonly", async ({ conversations, turns }) => ({
    header: await conversations.get(id),
    turns: await turns.index("conversation").getAll(id),
  }));

/** Writes the edited turns; or all of them, if another tab has deleted the conversation meanwhile. */
export const save = (conversation, edited) =>
  transact("readwrite", async ({ conversations, turns }) => {
    const due = (await conversations.getKey(conversation.id)) ? edited : conversation.turns.values();
    await Promise.all([conversations.put(conversation.header), ...Array.from(due, (turn) => turns.put(turn))]);
  });

export const remove = (id) =>
  transact("readwrite", async ({ conversations, turns }) => {
    const keys = await turns.index("conversation").getAllKeys(id);
    await Promise.all([conversations.delete(id), ...keys.map((key) => turns.delete(key))]);
  });

/** Adds the records that are missing, and changes none that is there. */
export const restore = (file) =>
  transact("readwrite", async (stores) => {
    for (const name of STORES) {
      for (const record of file[name]) {
        if (!(await stores[name].getKey(record.id))) await stores[name].add(record);
      }
    }
  });
