// The messages of the chat that is open.

import { byId, setChildren } from "./dom.js";
import { MessageView } from "./message_view.js";

const NEAR_THE_END_PX = 48;

export class Transcript {
  #views = new WeakMap();
  #actions;

  constructor(actions) {
    this.#actions = actions;
  }

  viewOf(message) {
    if (!this.#views.has(message)) this.#views.set(message, new MessageView(message, this.#actions));
    return this.#views.get(message);
  }

  /** It follows a growing reply, unless the user has scrolled up to read. */
  show(chat, { reply, markDrafts }) {
    const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
    const { path, versions } = chat;
    for (const message of path) {
      this.viewOf(message).update({ reply, markDrafts, versions: versions.get(message.parent) });
    }
    setChildren(
      byId("transcript"),
      path.map((message) => this.viewOf(message).node),
    );
    byId("transcript").classList.toggle("marking-drafts", markDrafts);
    byId("welcome").hidden = path.length > 0;
    if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX) this.scrollToEnd();
  }

  scrollToEnd() {
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }
}
