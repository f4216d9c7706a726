// One of the user's messages, and the box in which it is edited.

import { element } from "../common.js";
import { ask } from "../conversation/replies.js";
import { button, copy, iconButton, sendOnEnter, setEnabled } from "./controls.js";
import { thumbnail } from "./images.js";
import { Versions } from "./versions.js";

export class QuestionView {
  node = element("article", "user");
  #edit = iconButton("Edit", () => this.#openEditor(), "edit");
  #send = button("Send", () => this.#sendEdit());
  #box = element("textarea", "");
  #versions;
  #pictures;
  #shown;

  constructor(conversation, turn) {
    Object.assign(this, { conversation, turn });
    this.#versions = new Versions(conversation, turn);
    const copier = iconButton("Copy", (node) => copy(turn.text, node), "copy");
    this.#shown = [element("p", "bubble", turn.text), element("footer", "", this.#versions.node, copier, this.#edit)];
    this.#pictures = element("div", "pictures", ...turn.images.map(thumbnail));
    this.node.ariaLabel = "You";
    this.node.append(this.#pictures, ...this.#shown);

    this.#send.className = "primary";
    this.#box.ariaLabel = "Edited message";
    sendOnEnter(this.#box, () => this.#send.click());
    this.#box.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.preventDefault();
      this.#closeEditor();
    });
  }

  update() {
    this.#versions.update();
    for (const node of [this.#edit, this.#send]) setEnabled(node, !this.conversation.running);
  }

  #openEditor() {
    const actions = element(
      "div",
      "actions",
      button("Cancel", () => this.#closeEditor()),
      this.#send,
    );
    this.#box.value = this.turn.text;
    this.node.replaceChildren(this.#pictures, element("div", "editor", this.#box, actions));
    this.#box.focus();
  }

  #closeEditor() {
    this.node.replaceChildren(this.#pictures, ...this.#shown);
    this.#edit.focus();
  }

  #sendEdit() {
    const { parent, images } = this.turn;
    if (!this.#box.value.trim() && !images.length) return;
    this.#closeEditor();
    ask(this.conversation, parent, { text: this.#box.value, images });
  }
}
