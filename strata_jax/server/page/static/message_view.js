// One message on the page: its text, how it ended, and its buttons.

import { CONTEXT_ADVICE } from "./api.js";
import { button, copyButton, element, fitHeight, onEscape, setChildren, submitOnEnter } from "./dom.js";
import { formatCount } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { pictureItem } from "./pictures.js";

const ENDINGS = {
  stopped: "Stopped.",
  failed: "The server broke off this reply.",
  unfinished: "This reply was not finished.",
  length: "Cut off at the most tokens that a reply may have. Settings can raise that.",
  context: `Cut off, as the model's context is full. ${CONTEXT_ADVICE}`,
};

/** Text as it is, which only grows, with <mark> around some spans. */
class PlainView {
  node = element("div", { className: "plain" });
  #length = 0;

  show(text, marked = []) {
    for (const { start, end } of marked.slice(marked.findLastIndex((span) => span.end <= this.#length) + 1)) {
      const from = Math.max(start, this.#length);
      this.node.append(text.slice(this.#length, from), element("mark", {}, text.slice(from, end)));
      this.#length = end;
    }
    if (text.length > this.#length) this.node.append(text.slice(this.#length));
    this.#length = text.length;
  }
}

export class MessageView {
  #message;
  #actions;
  #editor = null;
  #state;
  #pictures = element("ul", { className: "pictures" });
  #plain = new PlainView();
  #markdown = new MarkdownView();
  #reasoning = new PlainView();
  #reasoningTitle = element("summary");
  #reasoningBox = element("details", { className: "reasoning" }, this.#reasoningTitle, this.#reasoning.node);
  #progressBar = element("progress", { ariaLabel: "Prompt read" });
  #progressText = element("span");
  #progress = element("div", { className: "progress" }, this.#progressBar, this.#progressText);
  #ending = element("p", { className: "ending" });
  #versionNumber = element("span");
  #earlier = element("button", { ariaLabel: "Earlier version", onclick: () => this.#step(-1) }, "‹");
  #later = element("button", { ariaLabel: "Later version", onclick: () => this.#step(1) }, "›");
  #versions = element("span", { className: "versions" }, this.#earlier, this.#versionNumber, this.#later);
  #edit = button("Edit", () => this.#openEditor());
  #regenerate = button("Regenerate", () => this.#actions.regenerate(this.#message));
  #copy = copyButton(() => this.#message.content, "Copy message");
  #buttons = element("div", { className: "actions" }, this.#versions, this.#copy, this.#edit, this.#regenerate);

  /** `actions` has edit(message, text), regenerate(message) and choose(message). */
  constructor(message, actions) {
    this.#message = message;
    this.#actions = actions;
    this.#pictures.append(...(message.pictures ?? []).map((picture) => pictureItem(picture)));
    this.node = element("article", { className: message.role, ariaLabel: message.role === "user" ? "You" : "Model" });
  }

  /** `state.reply` is the Reply that is being written in this chat, if any. `state.versions` include this message. */
  update(state = this.#state) {
    this.#state = state;
    const { content, reasoning, drafted, ending } = this.#message;
    const isWriting = state.reply?.message === this.#message;
    const parts = this.#pictures.hasChildNodes() ? [this.#pictures] : [];
    if (reasoning) {
      this.#reasoningTitle.textContent = isWriting && !content ? "Reasoning…" : "Reasoning";
      this.#reasoning.show(reasoning, drafted.reasoning);
      parts.push(this.#reasoningBox);
    }
    parts.push(this.#editor ?? this.#textNode());
    if (isWriting && !content && !reasoning) parts.push(this.#progressNode(state.reply.progress));
    if (!isWriting && ending in ENDINGS) parts.push(Object.assign(this.#ending, { textContent: ENDINGS[ending] }));
    if (!isWriting && !this.#editor) parts.push(this.#buttonsNode());
    if (this.#editor) this.#editor.elements.confirm.disabled = Boolean(state.reply);
    this.node.ariaBusy = isWriting;
    setChildren(this.node, parts);
  }

  focusVersions() {
    (this.#later.disabled ? this.#earlier : this.#later).focus();
  }

  #textNode() {
    const { role, content, drafted } = this.#message;
    const view = role === "user" || this.#state.markDrafts ? this.#plain : this.#markdown;
    view.show(content, drafted?.content);
    return view.node;
  }

  #progressNode(progress) {
    if (progress) Object.assign(this.#progressBar, { max: progress.total, value: progress.processed });
    this.#progressText.textContent = progress
      ? `Reading the prompt: ${formatCount(progress.processed)} of ${formatCount(progress.total)} tokens`
      : "Waiting for the server";
    return this.#progress;
  }

  #buttonsNode() {
    const { versions, reply } = this.#state;
    const number = versions.indexOf(this.#message) + 1;
    this.#versions.hidden = versions.length === 1;
    this.#versionNumber.textContent = `${number} / ${versions.length}`;
    this.#earlier.disabled = Boolean(reply) || number === 1;
    this.#later.disabled = Boolean(reply) || number === versions.length;
    this.#edit.disabled = this.#regenerate.disabled = Boolean(reply);
    this.#regenerate.hidden = this.#message.role === "user";
    return this.#buttons;
  }

  #step(by) {
    const { versions } = this.#state;
    this.#actions.choose(versions[versions.indexOf(this.#message) + by]);
  }

  #openEditor() {
    const box = element("textarea", { value: this.#message.content, rows: 1, ariaLabel: "Edited text" });
    const confirmLabel = this.#message.role === "user" ? "Send again" : "Save";
    const confirm = element("button", { name: "confirm", className: "primary" }, confirmLabel);
    const cancel = button("Cancel", () => this.#closeEditor());
    this.#editor = element(
      "form",
      { className: "editor" },
      box,
      element("div", { className: "buttons" }, cancel, confirm),
    );
    this.#editor.onsubmit = (event) => {
      event.preventDefault();
      if (!(box.value.trim() || this.#pictures.hasChildNodes()) || this.#state.reply) return;
      this.#closeEditor();
      this.#actions.edit(this.#message, box.value);
    };
    onEscape(this.#editor, () => this.#closeEditor());
    box.oninput = () => fitHeight(box);
    submitOnEnter(box);
    this.update();
    fitHeight(box);
    box.focus();
  }

  #closeEditor() {
    this.#editor = null;
    this.update();
    this.#edit.focus();
  }
}
