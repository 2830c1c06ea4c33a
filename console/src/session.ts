/** The state that all views share: the API key, and whether the server can be reached. */

import { useSyncExternalStore } from "preact/compat";

/** A value outside any component, which components can follow with `useStore`. */
export class Store<T> {
  private listeners = new Set<() => void>();

  constructor(private value: T) {}

  get = (): T => this.value;

  set(value: T): void {
    this.value = value;
    for (const listener of this.listeners) listener();
  }

  subscribe = (listener: () => void) => {
    this.listeners.add(listener);
    return () => void this.listeners.delete(listener);
  };
}

/** Return a store's value, and render again when it changes. */
export function useStore<T>(store: Store<T>): T {
  return useSyncExternalStore(store.subscribe, store.get);
}

// Not a cookie: a browser sends those to other ports of the host too, where guests' pages may be.
const STORED_KEY = "aenv-api-key";

export const apiKey = new Store(
  sessionStorage.getItem(STORED_KEY) ?? localStorage.getItem(STORED_KEY) ?? "",
);
export const signOutReason = new Store("");
export const isReachable = new Store(true);

/** Keep a key for this tab, or with `remember`, for this browser. */
export function signIn(key: string, remember: boolean): void {
  (remember ? localStorage : sessionStorage).setItem(STORED_KEY, key);
  signOutReason.set("");
  apiKey.set(key);
}

/** Forget the key. The sign-in form shows the reason. */
export function signOut(reason = ""): void {
  sessionStorage.removeItem(STORED_KEY);
  localStorage.removeItem(STORED_KEY);
  signOutReason.set(reason);
  apiKey.set("");
}

// Signing out in one tab signs out the others that used the remembered key.
addEventListener("storage", (event) => {
  if (event.key === STORED_KEY && !event.newValue && event.oldValue === apiKey.get()) signOut();
});
