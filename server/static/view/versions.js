// The arrows between a turn's versions.

import { element, setText } from "../common.js";
import { iconButton, setEnabled } from "./controls.js";

export class Versions {
  #place = element("span", "");
  #arrows = [
    iconButton("Previous version", () => this.#step(-1), "left"),
    iconButton("Next version", () => this.#step(1), "right"),
  ];
  node = element("span", "versions", this.#arrows[0], this.#place, this.#arrows[1]);

  constructor(conversation, turn) {
    Object.assign(this, { conversation, turn });
    for (const arrow of this.#arrows) arrow.dataset.repeats = "";
  }

  update() {
    const versions = this.conversation.versions(this.turn);
    const index = versions.indexOf(this.turn);
    this.node.hidden = versions.length < 2;
    setText(this.#place, `${index + 1}/${versions.length}`);
    setEnabled(this.#arrows[0], !this.conversation.running && index > 0);
    setEnabled(this.#arrows[1], !this.conversation.running && index < versions.length - 1);
  }

  #step(by) {
    const versions = this.conversation.versions(this.turn);
    this.conversation.set({ leaf: versions[versions.indexOf(this.turn) + by].id });
  }
}
