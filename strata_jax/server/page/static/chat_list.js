// The list of chats. Each is a link, so the browser's Back button and its tabs work on them.

import { button, byId, element } from "./dom.js";
import { loadUnsent, newestChatsFirst, removeChat, saveChat, saveUnsent } from "./library.js";

export class ChatList {
  #deleted = []; // until the page is closed
  #onDelete;

  constructor({ onDelete, onOpen }) {
    this.#onDelete = onDelete;
    byId("undo-delete").onclick = () => {
      const { chat, unsent } = this.#deleted.pop();
      saveChat(chat);
      saveUnsent(chat, unsent);
      byId("deleted").hidden = !this.#deleted.length;
      location.hash = chat.id;
    };
    byId("chats").onclick = (event) => {
      if (!event.target.closest("a")) return;
      byId("chats").hidePopover(); // on a narrow screen, where it covers the chat
      setTimeout(onOpen); // after the link has been followed
    };
  }

  show(openChat) {
    const item = (chat) => {
      const link = element("a", { href: `#${chat.id}`, ariaCurrent: chat === openChat ? "page" : null }, chat.title);
      const remove = button("×", () => this.#delete(chat), { ariaLabel: `Delete ${chat.title}`, title: "Delete" });
      return element("li", {}, link, remove);
    };
    byId("chat-list").replaceChildren(...newestChatsFirst().map(item));
  }

  #delete(chat) {
    this.#deleted.push({ chat, unsent: loadUnsent(chat) });
    saveUnsent(chat, "");
    removeChat(chat);
    this.#onDelete(chat);
    byId("deleted").hidden = false;
    byId("undo-delete").focus();
  }
}
