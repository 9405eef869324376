// JSON values in the browser's localStorage. Each has a key of its own, so that two tabs do not overwrite each other.

import { clearProblem, showProblem } from "./problems.js";

const PREFIX = "strata-jax/v1/";
const CANNOT_SAVE =
  "The browser's storage is full or turned off, so a reload would lose your latest changes. Deleting old chats makes room.";

const unsaved = new Map(); // what the browser refused; null stands for a removal

export function load(key) {
  if (unsaved.has(key)) return unsaved.get(key);
  try {
    return JSON.parse(localStorage.getItem(PREFIX + key));
  } catch {
    return null; // the next `save` says that storage is off
  }
}

/** A value of null removes the key. Whatever was refused earlier is tried again. */
export function save(key, value) {
  unsaved.set(key, value);
  for (const each of new Set([key, ...unsaved.keys()])) {
    if (write(each, unsaved.get(each))) unsaved.delete(each);
  }
  if (unsaved.size) showProblem("storage", CANNOT_SAVE);
  else clearProblem("storage");
}

function write(key, value) {
  try {
    if (value === null) localStorage.removeItem(PREFIX + key);
    else localStorage.setItem(PREFIX + key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function keysUnder(folder) {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX + folder));
    return keys.map((key) => key.slice(PREFIX.length));
  } catch {
    return [];
  }
}

export function onChangeInAnotherTab(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}
