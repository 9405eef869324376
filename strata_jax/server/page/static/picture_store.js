// Pictures as data URLs, in IndexedDB, as a few would fill localStorage. A message has each one's { id, name }.

import { showProblem } from "./problems.js";

const STORE = "pictures";
const CANNOT_SAVE = "The browser's storage is full or turned off, so a reload would lose a picture.";

const inMemory = new Map(); // those that this page has used; it outlasts a deletion, which can be undone

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("strata-jax", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

/** `work` gets the store, and may return a request. Gives that one's result once all is committed. */
async function transact(mode, work) {
  const transaction = (await database).transaction(STORE, mode);
  const request = work(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export async function savePicture(id, url) {
  inMemory.set(id, url);
  await transact("readwrite", (store) => store.put(url, id)).catch(() => showProblem("picture", CANNOT_SAVE));
}

/** Undefined if the browser no longer has it. */
export async function loadPicture(id) {
  if (!inMemory.has(id)) {
    const url = await transact("readonly", (store) => store.get(id)).catch(() => undefined);
    if (url) inMemory.set(id, url);
  }
  return inMemory.get(id);
}

/** `idsInUse` is called once the store is ours alone, as another tab may just have added a picture. */
export async function removePicturesExcept(idsInUse) {
  function sweep(store) {
    store.getAllKeys().onsuccess = ({ target }) => {
      const kept = new Set(idsInUse());
      for (const id of target.result) if (!kept.has(id)) store.delete(id);
    };
  }
  await transact("readwrite", sweep).catch(() => {}); // storage that is off holds nothing
}
