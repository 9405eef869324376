// The chats that this browser keeps, and the unsent text of each.

import { Chat } from "./chat.js";
import { keysUnder, load, onChangeInAnotherTab, save } from "./storage.js";

const FOLDER = "chat/";
const chats = new Map();

function read(key) {
  const stored = load(key);
  if (stored?.messages?.length) chats.set(stored.id, new Chat(stored));
  else chats.delete(key.slice(FOLDER.length));
}

keysUnder(FOLDER).forEach(read);

export const findChat = (id) => chats.get(id);

export const newestChatsFirst = () => [...chats.values()].sort((a, b) => b.updated - a.updated);

export function saveChat(chat) {
  if (!chat.messages.length) return removeChat(chat);
  chats.set(chat.id, chat);
  save(FOLDER + chat.id, chat);
}

export function removeChat(chat) {
  chats.delete(chat.id);
  save(FOLDER + chat.id, null);
}

/** `listener` gets the chat's id, once `findChat` has its new contents. */
export function onChatChangedElsewhere(listener) {
  onChangeInAnotherTab((key) => {
    if (!key.startsWith(FOLDER)) return;
    read(key);
    listener(key.slice(FOLDER.length));
  });
}

const unsentKey = (chat) => `unsent/${chat.messages.length ? chat.id : "new"}`;

export const loadUnsent = (chat) => load(unsentKey(chat)) ?? "";

export const saveUnsent = (chat, text) => save(unsentKey(chat), text || null);
