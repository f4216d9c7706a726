// A conversation is a tree of turns. An edited message or a regenerated reply is a sibling of the old one, so nothing
// is ever overwritten. The page shows one path through the tree.

import { FORMAT } from "../storage/format.js";

const TITLE_LENGTH = 80;

// crypto.randomUUID is missing on plain HTTP, which is how a phone reaches the server.
const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (word) => word.toString(36)).join("");

export const isBlank = (turn) => turn.role === "assistant" && !turn.text && !turn.reasoning;

/** Emits "edit" for what must be saved, and "change" for what must be shown. The detail is the turn, if any. */
export class Conversation extends EventTarget {
  turns = new Map(); // by id, each after its parent
  running = null; // the request in flight: its turn, how to stop it, and a check's progress
  #edited = new Set(); // the ids of turns that this tab has written

  constructor(header, turns = []) {
    super();
    this.header = header;
    for (const turn of turns) this.turns.set(turn.id, turn);
  }

  static blank(settings) {
    return new Conversation({ format: FORMAT, id: newId(), title: "", updated: Date.now(), leaf: null, settings });
  }

  get id() {
    return this.header.id;
  }

  /** The turns that are shown: those down to the leaf, and from there the newest of each choice. */
  get path() {
    const path = this.pathTo(this.header.leaf);
    for (let next; (next = this.#children(path.at(-1)?.id ?? null).at(-1));) path.push(next);
    return path;
  }

  pathTo(id) {
    const path = [];
    for (let turn = this.turns.get(id); turn; turn = this.turns.get(turn.parent)) path.unshift(turn);
    return path;
  }

  /** A turn and its siblings, but for attempts that came to nothing. */
  versions(turn) {
    const matters = (other) => other === turn || !isBlank(other) || this.#children(other.id).length > 0;
    return this.#children(turn.parent).filter(matters);
  }

  /** Adds a turn below a parent's id, and shows it. */
  add(parent, fields) {
    const created = Math.max(Date.now(), ...Array.from(this.turns.values(), (turn) => turn.created + 1));
    const turn = { id: newId(), conversation: this.id, parent, created, ...fields };
    this.turns.set(turn.id, turn);
    this.header.title ||= [...turn.text.trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("") || "An image";
    Object.assign(this.header, { leaf: turn.id, updated: created });
    this.edit(turn);
    return turn;
  }

  edit(turn, fields = {}) {
    this.#edited.add(turn.id);
    this.#emit(["edit", "change"], Object.assign(turn, fields));
  }

  /** Sets the `leaf` or the `settings`. */
  set(fields) {
    Object.assign(this.header, fields);
    this.#emit(["edit", "change"]);
  }

  setRunning(running) {
    const { turn } = running ?? this.running;
    this.running = running;
    this.#emit(["change"], turn);
  }

  /** Takes in what another tab has saved. Each turn has one writer, so the two never disagree. */
  merge({ header, turns }) {
    this.header.settings = header.settings;
    for (const turn of turns) {
      if (!this.#edited.has(turn.id)) this.turns.set(turn.id, Object.assign(this.turns.get(turn.id) ?? {}, turn));
    }
    this.#emit(["change"], this.path.at(-1));
  }

  #children(id) {
    return [...this.turns.values()].filter((turn) => turn.parent === id);
  }

  #emit(types, turn) {
    for (const type of types) this.dispatchEvent(new CustomEvent(type, { detail: turn }));
  }
}
