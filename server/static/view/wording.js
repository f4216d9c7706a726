// What is said under a reply: its figures, how it ended, and what a check found.

import { count, listed, number, percent } from "../common.js";
import { isBlank } from "../conversation/conversation.js";

const NOTICEABLE = 1.1; // times as long

const duration = (seconds) => `${number(seconds, seconds < 10 ? 2 : 1)} s`;

function speed({ tokens, first, seconds }) {
  const rate = (tokens - 1) / (seconds - first);
  return tokens > 1 && seconds > first && `${number(rate, rate < 10 ? 1 : 0)} tok/s`;
}

export function figuresLine(figures) {
  const { tokens, prompt, cached, drafted, accepted, seed } = figures;
  return listed(
    count(tokens, "token"),
    speed(figures),
    `${number(cached)} of ${number(prompt)} prompt tokens cached`,
    drafted && `${number(accepted)} of ${count(drafted, "draft")} accepted`,
    `seed ${seed}`,
  );
}

/** Nothing, for a reply that came to its own end. */
export function endingLine(turn) {
  switch (turn.end) {
    case "finished":
      return isBlank(turn) ? "The model ended its turn without a word." : "";
    case "failed":
      return turn.error;
    case "stopped":
      return isBlank(turn)
        ? "You stopped this reply before it began. Retry, or write another message."
        : "You stopped this reply. Retry, or write on: the model will see it as it stands.";
    case "length":
      return turn.figures?.tokens === turn.settings.max_tokens
        ? "This reply reached the longest that Settings allow."
        : "This reply was cut off, because the model's context is full. Start a new chat to go on.";
    default:
      return "This reply is unfinished. Another tab is writing it, or its tab was closed.";
  }
}

export const progressLines = (progress) => [
  `Running it again without drafts or cache… ${percent(progress || 0, 1)}`,
  "",
];

/** A headline and its details. */
export function checkLines({ figures: original, check: { verdict, figures: plain, error } }) {
  if (verdict === "failed") return ["The check could not run.", error];
  if (verdict === "different") {
    const causes = "Another model, build or flag explains that, and so does a template that tells the model the date.";
    return ["The reply came out differently.", `${causes} If nothing has changed, it is a fault: run lanewise verify.`];
  }
  const ratio = plain.seconds / original.seconds;
  const times = (factor) => `${number(factor, 1)}×`;
  const pace =
    ratio >= NOTICEABLE
      ? `${times(ratio)} slower`
      : 1 / ratio >= NOTICEABLE
        ? `${times(1 / ratio)} faster`
        : "about as fast";
  const details = listed(
    `${duration(plain.seconds)} against ${duration(original.seconds)}`,
    `first token after ${duration(plain.first)} against ${duration(original.first)}`,
    !original.accepted && !original.cached && "the first run had no help from either",
  );
  return [`Identical without drafts or cache, and ${pace}.`, details];
}
