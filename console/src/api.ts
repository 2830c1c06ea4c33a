/** The client of the server's public API, and the polling that keeps views up to date. */

import { QueryClient, useQuery } from "@tanstack/preact-query";
import type { components } from "./schema";
import { apiKey, isReachable, signOut } from "./session";

/** The API's types, which `scripts/lint-console` generates from /openapi.json. */
export type Api = components["schemas"];

type Parameters = Record<string, string | number | boolean | null | undefined>;

// A poll waits this many times as long as its last answer took. So it takes a thirtieth of the
// server's time at most, however large its answer and however busy the server.
const REST_PER_REQUEST = 30;
const LONGEST_REST_MS = 120_000;
const READ_TIMEOUT_MS = 60_000;

/** An answer of the server that is not a success. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export const queries = new QueryClient({
  defaultOptions: { queries: { retry: false, networkMode: "always", gcTime: 60_000 } },
});

/** Build a path from a template literal, with each value escaped as one segment. */
export function path(parts: TemplateStringsArray, ...values: string[]): string {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/** Add a query to a path. Empty values are left out. */
export function withQuery(base: string, parameters: Parameters): string {
  const given = Object.entries(parameters).filter(([, value]) => value || value === 0);
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return given.length ? `${base}?${query}` : base;
}

/** Split "key=value" at its first equals sign. */
export function splitLabel(label: string): [string, string] {
  const [key = "", ...value] = label.split("=");
  return [key, value.join("=")];
}

/** Encode "key=value" labels as the `metadata` filter, which the server decodes twice. */
export function metadataFilter(labels: string[]): string {
  const encoded = (text: string) => encodeURIComponent(encodeURIComponent(text));
  return labels.map((label) => splitLabel(label).map(encoded).join("=")).join("&");
}

/** Send a request, note whether the server could be reached, and throw unless it succeeded. */
export async function send(url: string, init: RequestInit): Promise<Response> {
  let response: Response;
  try {
    response = await fetch(url, { ...init, cache: "no-store", redirect: "error" });
  } catch (error) {
    if (error instanceof DOMException && error.name === "AbortError") throw error;
    isReachable.set(false);
    throw new Error("The server did not answer.");
  }
  if (response.ok) return response;
  // A proxy in front of the server does not answer in JSON.
  const body: { message?: string } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, body.message ?? `The answer was HTTP ${response.status}.`);
}

async function sendWithKey(url: string, init: RequestInit): Promise<Response> {
  try {
    return await send(url, { ...init, headers: { "X-API-Key": apiKey.get() } });
  } catch (error) {
    if (error instanceof ApiError && error.status === 401) {
      signOut("The server no longer accepts your key. It may have been revoked.");
    }
    throw error;
  }
}

/** Change something on the server, and then refresh all that is shown. */
export async function change<T>(method: string, url: string, body?: object): Promise<T> {
  try {
    const response = await sendWithKey(url, { method, body: body && JSON.stringify(body) });
    return response.status === 204 ? (undefined as T) : await response.json();
  } finally {
    refreshSoon();
  }
}

let refreshTimer: number | undefined;

/** Refresh all that is shown. A burst of changes causes only one refresh. */
export function refreshSoon(): void {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(() => queries.invalidateQueries(), 100);
}

/** The body of an answer, and the token of the next page if it is a list that has one. */
export interface Answer<T> {
  body: T;
  nextToken: string | null;
}

/** Read from the control plane once. */
export async function read<T>(url: string): Promise<Answer<T>> {
  const response = await sendWithKey(url, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
  return { body: await response.json(), nextToken: response.headers.get("X-Next-Token") };
}

/** Something that is being loaded. After a failed refresh it has both old data and an error. */
export interface Resource<T> {
  data: T | undefined;
  error: Error | null;
}

const lastDurations = new WeakMap<object, number>();

/** Load a value, and again every so many seconds while the page is visible. With 0, only once. */
export function usePolled<T>(key: string | null, load: () => Promise<T>, seconds = 0): Resource<T> {
  const { data, error } = useQuery({
    queryKey: [key],
    enabled: key !== null,
    refetchOnWindowFocus: seconds > 0,
    queryFn: async ({ queryKey }) => {
      const began = performance.now();
      const value = await load();
      const query = queries.getQueryCache().find({ queryKey });
      if (query) lastDurations.set(query, performance.now() - began);
      return value;
    },
    refetchInterval: (query) => {
      const rest = Math.min(LONGEST_REST_MS, REST_PER_REQUEST * (lastDurations.get(query) ?? 0));
      return seconds > 0 && Math.max(seconds * 1000, rest);
    },
  });
  return { data, error };
}

/** Poll a route of the control plane. It is read once more when the polling stops. */
export function useApi<T>(url: string | null, seconds = 0) {
  const { data, error } = usePolled(
    url && `${url} every ${seconds}`,
    () => read<T>(url ?? ""),
    seconds,
  );
  return { data: data?.body, nextToken: data?.nextToken, error };
}
