// The list of chats. Each is a link, so the browser's Back button and its tabs work on them.

import { button, byId, element } from "./dom.js";
import {
  loadAttached,
  loadUnsent,
  newestChatsFirst,
  removeChat,
  removeUnusedPictures,
  saveAttached,
  saveChat,
  saveUnsent,
} from "./library.js";
import { loadPicture, savePicture } from "./picture_store.js";

export class ChatList {
  #deleted = []; // until the page is closed
  #onDelete;

  constructor({ onDelete, onOpen }) {
    this.#onDelete = onDelete;
    byId("undo-delete").onclick = () => {
      const { chat, unsent, attached } = this.#deleted.pop();
      saveChat(chat);
      saveUnsent(chat, unsent);
      saveAttached(chat, attached);
      for (const { id } of [...chat.pictures, ...attached]) loadPicture(id).then((url) => url && savePicture(id, url));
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
    const attached = loadAttached(chat);
    this.#deleted.push({ chat, unsent: loadUnsent(chat), attached });
    saveUnsent(chat, "");
    saveAttached(chat, []);
    removeChat(chat);
    // They are first read into memory, for Undo.
    Promise.all([...chat.pictures, ...attached].map(({ id }) => loadPicture(id))).then(removeUnusedPictures);
    this.#onDelete(chat);
    byId("deleted").hidden = false;
    byId("undo-delete").focus();
  }
}
