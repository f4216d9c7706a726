// The stored form of conversations, which every later release must open: see docs/compatibility.md.
// Reading is forgiving. A damaged field gets a default, and a field that is not known is kept.

export const FORMAT = 1;

const FIGURES = ["tokens", "prompt", "cached", "drafted", "accepted", "seed", "first", "seconds"];
const SETTINGS = {
  system: "string",
  enable_thinking: "boolean",
  temperature: "number",
  top_p: "number",
  top_k: "number",
  min_p: "number",
  repetition_penalty: "number",
  presence_penalty: "number",
  max_tokens: "number",
  seed: "number",
};

const isText = (value) => typeof value === "string";
const isImage = (value) => isText(value) && value.startsWith("data:image/");
const isFigures = (value) => FIGURES.every((name) => Number.isFinite(value?.[name]));
const isTurn = (record) => isText(record.text) && ["user", "assistant"].includes(record.role);

const text = (value) => (isText(value) ? value : "");
const time = (value) => (Number.isFinite(value) ? value : 0);

export function readSettings(value) {
  return Object.fromEntries(Object.entries(value ?? {}).filter(([name, setting]) => typeof setting === SETTINGS[name]));
}

export const isNewer = (header) => Number.isInteger(header.format) && header.format > FORMAT;

export function readHeader(record) {
  return {
    ...record,
    format: isNewer(record) ? record.format : FORMAT,
    title: text(record.title) || "Untitled",
    updated: time(record.updated),
    settings: readSettings(record.settings),
  };
}

/** The turns that can be read, oldest first. One whose parent is lost follows the turn before it. */
export function readTurns(records) {
  const turns = records
    .filter(isTurn)
    .map(readTurn)
    .sort((a, b) => a.created - b.created);
  const earlier = new Set([null]);
  for (const [index, turn] of turns.entries()) {
    if (!earlier.has(turn.parent)) turn.parent = turns[index - 1]?.id ?? null;
    earlier.add(turn.id);
  }
  return turns;
}

function readTurn(record) {
  const turn = { ...record, created: time(record.created) };
  if (turn.role === "user") return { ...turn, images: [turn.images].flat().filter(isImage) };
  const figures = isFigures(turn.figures) ? turn.figures : null;
  const { verdict } = turn.check ?? {};
  const isCheck = verdict === "identical" ? isFigures(turn.check.figures) : ["different", "failed"].includes(verdict);
  return {
    ...turn,
    reasoning: text(turn.reasoning),
    settings: readSettings(turn.settings),
    end: ["finished", "length", "stopped", "failed"].includes(turn.end) ? turn.end : null,
    error: text(turn.error),
    figures,
    check: figures && isCheck ? turn.check : null,
  };
}

/** An exported file holds the records as they are stored, damaged ones too. */
export const writeFile = ({ conversations, turns }) => JSON.stringify({ format: FORMAT, conversations, turns });

export function readFile(json) {
  const file = JSON.parse(json) ?? {};
  if (isNewer(file)) throw new Error("it was written by a newer Lanewise");
  const areRecords = (list) => Array.isArray(list) && list.every((record) => isText(record?.id));
  if (!areRecords(file.conversations) || !areRecords(file.turns)) throw new Error("it is not an export of this page");
  return file;
}
