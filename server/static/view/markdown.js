// A model's Markdown. Its HTML stays text and its images become links, so it can neither run nor fetch anything.
// DOMPurify and the page's content security policy each hold to that a second time.

import { element } from "../common.js";
import DOMPurify from "../vendor/dompurify/purify.es.mjs";
import hljs from "../vendor/highlight.js/highlight.min.js";
import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";
import { copy } from "./controls.js";
import { patchChildren } from "./patch.js";

const MOST_HIGHLIGHTED = 50_000; // characters in a block of code
const LINK = /^(https?:\/\/|mailto:)/i;
const BLOCKS = "blockquote div h1 h2 h3 h4 h5 h6 hr li ol p pre table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: `${BLOCKS} a br button code em s span strong`.split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "rel", "start", "target", "title"],
  ADD_URI_SAFE_ATTR: ["align", "rel", "start", "target"],
  ALLOWED_URI_REGEXP: LINK,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false, breaks: true, linkify: true });
const { escapeHtml: escape } = parser.utils;
parser.linkify.set({ fuzzyLink: false }); // or main.py would be a site in Paraguay
parser.validateLink = (url) => LINK.test(url);

const link = (token) =>
  `<a href="${escape(token.attrGet("href") ?? token.attrGet("src"))}" target="_blank" rel="noreferrer">`;
const cell = (token) => `<${token.tag} align="${token.attrGet("style")?.replace("text-align:", "") ?? "left"}">`;

function code({ content, info }) {
  const [language] = info.trim().split(/\s/);
  const known = hljs.getLanguage(language) && content.length <= MOST_HIGHLIGHTED;
  const text = content.replace(/\n$/, "");
  const html = known ? hljs.highlight(text, { language, ignoreIllegals: true }).value : escape(text);
  const caption = `<div class="caption"><span>${escape(language)}</span><button class="copy">Copy</button></div>`;
  return `<div class="code">${caption}<pre><code>${html}</code></pre></div>`;
}

const RULES = {
  fence: code,
  code_block: code,
  link_open: link,
  image: (token) => `${link(token)}Image: ${escape(token.content || token.attrGet("src"))}</a>`,
  th_open: cell,
  td_open: cell,
  // Also in a tight list, which would else be rebuilt, and lose its selection, when a blank line makes it loose.
  paragraph_open: () => "<p>",
  paragraph_close: () => "</p>",
  list_item_open: () => "<li>",
};
for (const [name, rule] of Object.entries(RULES)) parser.renderer.rules[name] = (tokens, index) => rule(tokens[index]);

/** The tokens of each block that stands at the top level. */
function blocksOf(text) {
  const blocks = [];
  for (const token of parser.parse(text, {})) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

/** Shows a text that grows. Only the blocks that have changed are drawn again. */
export class Markdown {
  node = element("div", "markdown");
  #text = "";
  #drawn = []; // each block's tokens, as JSON

  constructor() {
    this.node.addEventListener("click", ({ target }) => {
      if (target.matches(".copy")) copy(target.closest(".code").querySelector("code").textContent, target);
    });
  }

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    const blocks = blocksOf(text);
    this.#drawn = blocks.map((tokens, index) => {
      const source = JSON.stringify(tokens);
      if (source !== this.#drawn[index]) this.#draw(tokens, index);
      return source;
    });
    for (const extra of [...this.node.children].slice(blocks.length)) extra.remove();
  }

  #draw(tokens, index) {
    const block = this.node.children[index] ?? this.node.appendChild(element("div", "block"));
    patchChildren(block, DOMPurify.sanitize(parser.renderer.render(tokens, parser.options, {}), ALLOWED));
  }
}
