// What a person has entered and not yet sent, kept in the browser so that it outlasts a reload.
//
// Values are in the tab's session storage. Files are too large for that, so they are in IndexedDB, and a value holds
// their keys. Both are also in memory, so a storage that is full or refused loses nothing until the next reload.

import { randomId } from "./api.js";

const DATABASE = `dawam files ${location.pathname}`;
/** IndexedDB outlasts the tab, so the files of a tab that was closed are deleted by their age. */
const FILE_LIFE_MS = 7 * 24 * 3600 * 1000;

const keyOf = (name) => `dawam ${name} ${location.pathname}`;
const values = new Map();
const files = new Map();

/** Emits a value's name when it changes. */
export const changes = new EventTarget();

export function kept(name) {
  if (!values.has(name)) values.set(name, JSON.parse(sessionStorage.getItem(keyOf(name))));
  return values.get(name);
}

export function keep(name, value) {
  values.set(name, value);
  sessionStorage.removeItem(keyOf(name));
  try {
    if (value != null) sessionStorage.setItem(keyOf(name), JSON.stringify(value));
  } catch {}
  changes.dispatchEvent(new Event(name));
}

/** Returns a description of the file, which a value can hold. */
export function keepFile(file) {
  const key = `${Date.now()} ${randomId()}`;
  files.set(key, file);
  inDatabase((store) => {
    store.delete(IDBKeyRange.upperBound(`${Date.now() - FILE_LIFE_MS}`));
    return store.put(file, key);
  });
  return { key, name: file.name, type: file.type, size: file.size };
}

export async function keptFile({ key, name }) {
  const file = files.get(key) ?? (await inDatabase((store) => store.get(key)));
  if (!file) throw Error(`The browser no longer has ${name}. Remove it, and attach it again.`);
  files.set(key, file);
  return file;
}

export function forgetFile({ key }) {
  files.delete(key);
  inDatabase((store) => store.delete(key));
}

/** Wipes all that this tab keeps, and every tab's files. Resolves once the files are gone too. */
export function forgetKept() {
  const isOurs = (key) => key.startsWith("dawam ") && key.endsWith(` ${location.pathname}`);
  for (const key of Object.keys(sessionStorage).filter(isOurs)) sessionStorage.removeItem(key);
  for (const name of [...values.keys()]) keep(name, null);
  files.clear();
  return new Promise((resolve) => {
    Object.assign(indexedDB.deleteDatabase(DATABASE), { onsuccess: resolve, onerror: resolve });
  });
}

/** Resolves to the result of the request that `use` makes, or to nothing if the browser refuses. */
function inDatabase(use) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open(DATABASE);
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onerror = reject;
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("files", "readwrite");
      const request = use(transaction.objectStore("files"));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = reject;
      opening.result.close(); // An open connection would block `forgetKept`.
    };
  }).catch(() => {});
}
