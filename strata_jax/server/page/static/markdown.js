// Renders a reply. Its HTML stays text and a picture becomes a link, so that nothing is run or loaded.

import { copyButton, element, setChildren } from "./dom.js";
import purify from "./vendor/dompurify/purify.es.mjs";
import highlighter from "./vendor/highlight.js/highlight.min.js";
import MarkdownIt from "./vendor/markdown-it/markdown-it.esm.min.mjs";

const MOST_HIGHLIGHTED = 50_000; // characters in a block of code
const ALLOWED = {
  ALLOWED_TAGS:
    "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false, breaks: true, linkify: true });

parser.renderer.rules.image = (tokens, index) => {
  const { escapeHtml } = parser.utils;
  const address = tokens[index].attrGet("src");
  return `<a href="${escapeHtml(address)}">${escapeHtml(tokens[index].content || address)}</a>`;
};

// The page's content security policy forbids the style attribute, in which a column's alignment comes.
parser.renderer.rules.th_open = parser.renderer.rules.td_open = (tokens, index) => {
  const alignment = tokens[index].attrGet("style")?.replace("text-align:", "") ?? "left";
  return `<${tokens[index].tag} align="${alignment}">`;
};

/** The HTML of each paragraph, list or other outermost block. */
function blocksOf(text) {
  const references = {};
  const tokens = parser.parse(text, references);
  const blocks = [];
  let start = 0;
  for (const [index, token] of tokens.entries()) {
    if (token.level > 0 || token.nesting > 0) continue;
    blocks.push(parser.renderer.render(tokens.slice(start, index + 1), parser.options, references));
    start = index + 1;
  }
  return blocks;
}

function decorateCode(pre) {
  const code = pre.firstElementChild;
  const text = code.textContent.replace(/\n$/, "");
  const language = code.className.replace(/^language-/, "");
  if (highlighter.getLanguage(language) && text.length <= MOST_HIGHLIGHTED) {
    code.replaceChildren(purify.sanitize(highlighter.highlight(text, { language }).value, ALLOWED));
  }
  const caption = element(
    "figcaption",
    {},
    element("span", {}, language),
    copyButton(() => text, "Copy code"),
  );
  const figure = element("figure", { className: "code" }, caption);
  pre.replaceWith(figure);
  figure.append(pre);
}

function nodeOf(html) {
  const node = element("div", {}, purify.sanitize(html, ALLOWED));
  node.querySelectorAll("pre").forEach(decorateCode);
  for (const link of node.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  return node;
}

export class MarkdownView {
  node = element("div", { className: "markdown" });
  #text = "";
  #blocks = [];

  /** Only blocks that have changed are built anew, so the rest can be selected while a reply grows. */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#blocks = blocksOf(text).map((html, index) => {
      const before = this.#blocks[index];
      return before?.html === html ? before : { html, node: nodeOf(html) };
    });
    setChildren(
      this.node,
      this.#blocks.map((block) => block.node),
    );
  }
}
