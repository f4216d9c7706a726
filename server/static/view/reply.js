// One of the model's replies: its reasoning, its text, and what can be done with it.

import { element, setText } from "../common.js";
import { answer, check } from "../conversation/replies.js";
import { button, copy, iconButton, setEnabled } from "./controls.js";
import { Markdown } from "./markdown.js";
import { Versions } from "./versions.js";
import { checkLines, endingLine, figuresLine, progressLines } from "./wording.js";

export class ReplyView {
  #thoughts = new Markdown();
  #summary = element("summary", "");
  #reasoning = element("details", "reasoning", this.#summary, this.#thoughts.node);
  #content = new Markdown();

  #cause = element("p", "");
  #retry = button("Retry", () => answer(this.conversation, this.turn.parent), "again");
  #ending = element("div", "ending", this.#cause, this.#retry);

  #copy = iconButton("Copy", (node) => copy(this.turn.text, node), "copy");
  #again = iconButton("Regenerate", () => answer(this.conversation, this.turn.parent), "again");
  #check = button("Check", () => check(this.conversation, this.turn), "equal");
  #footer = element("footer", "", this.#copy, this.#again, this.#check);
  #figures = element("p", "figures");
  #verdict = element("div", "verdict", element("strong", ""), element("p", ""));
  #versions;

  node = element(
    "article",
    "assistant",
    this.#reasoning,
    this.#content.node,
    this.#ending,
    this.#footer,
    this.#verdict,
  );

  constructor(conversation, turn) {
    Object.assign(this, { conversation, turn });
    this.#versions = new Versions(conversation, turn);
    this.#footer.prepend(this.#versions.node);
    this.#footer.append(this.#figures);
    this.node.ariaLabel = "The model";
    this.#check.title = "Run this reply again without drafts or cache, and compare the two";
    this.#reasoning.addEventListener("toggle", () => this.update());
  }

  update() {
    const { turn } = this;
    const { running } = this.conversation;
    const writing = running?.turn === turn && !turn.end;
    this.node.ariaBusy = String(running?.turn === turn);
    this.node.classList.toggle("writing", writing);

    this.#reasoning.hidden = !turn.reasoning;
    setText(this.#summary, writing && !turn.text ? "Reasoning…" : "Reasoning");
    if (this.#reasoning.open) this.#thoughts.show(turn.reasoning);
    this.#content.show(turn.text);

    this.#showEnding(writing ? "" : endingLine(turn));
    this.#showFooter(writing);
    this.#showCheck(running?.turn === turn && !writing && running);
    for (const node of [this.#retry, this.#again, this.#check]) setEnabled(node, !running);
  }

  #showEnding(line) {
    this.#ending.hidden = !line;
    this.#ending.role = this.turn.end === "failed" ? "alert" : null;
    this.#retry.hidden = this.turn.end === "length";
    setText(this.#cause, line);
  }

  #showFooter(writing) {
    const { text, figures } = this.turn;
    this.#footer.hidden = writing;
    this.#copy.hidden = !text;
    this.#again.hidden = this.#check.hidden = !figures;
    this.#versions.update();
    setText(this.#figures, figures ? figuresLine(figures) : "");
  }

  #showCheck(running) {
    const lines = running ? progressLines(running.progress) : this.turn.check && checkLines(this.turn);
    this.#verdict.hidden = !lines;
    this.#verdict.dataset.verdict = running ? "running" : (this.turn.check?.verdict ?? "");
    lines?.forEach((line, index) => setText(this.#verdict.children[index], line));
  }
}
