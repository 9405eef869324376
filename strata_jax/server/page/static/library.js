// The chats that this browser keeps, and the unsent text and pictures of each.

import { Chat } from "./chat.js";
import { removePicturesExcept } from "./picture_store.js";
import { keysUnder, load, onChangeInAnotherTab, save } from "./storage.js";

const FOLDER = "chat/";
const ATTACHED = "attached/";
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

const nameOf = (chat) => (chat.messages.length ? chat.id : "new");

const unsentKey = (chat) => `unsent/${nameOf(chat)}`;

export const loadUnsent = (chat) => load(unsentKey(chat)) ?? "";

export const saveUnsent = (chat, text) => save(unsentKey(chat), text || null);

export const loadAttached = (chat) => load(ATTACHED + nameOf(chat)) ?? [];

export const saveAttached = (chat, pictures) => save(ATTACHED + nameOf(chat), pictures.length ? pictures : null);

export function removeUnusedPictures() {
  return removePicturesExcept(() => {
    const sent = [...chats.values()].flatMap((chat) => chat.pictures);
    return [...sent, ...keysUnder(ATTACHED).flatMap((key) => load(key) ?? [])].map((picture) => picture.id);
  });
}
