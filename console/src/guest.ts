/** Calls into a sandbox, in the Connect protocol that E2B's SDKs speak to its port 49983. */

import { type Api, send, withQuery } from "./api";

type Sandbox = Pick<Api["SandboxInfo"], "sandboxID" | "envdAccessToken">;

/** One message of a command's stream. */
export interface ProcessEvent {
  start?: { pid: number };
  data?: { pty?: string };
  end?: { status: string };
}

// Each message of a stream follows a byte of flags and four of length.
const HEADER_BYTES = 5;
const END_OF_STREAM = 2;

function headersFor(sandbox: Sandbox, more: Record<string, string>): Record<string, string> {
  const token = sandbox.envdAccessToken;
  return {
    "E2b-Sandbox-Id": sandbox.sandboxID,
    ...(token && { "X-Access-Token": token }),
    ...more,
  };
}

/** Call a method that has one answer, such as "filesystem.Filesystem/ListDir". */
export async function call<T>(sandbox: Sandbox, method: string, message: object, user = "") {
  const headers = headersFor(sandbox, { "Content-Type": "application/json" });
  if (user) headers.Authorization = `Basic ${btoa(`${user}:`)}`;
  const body = JSON.stringify(message);
  return (await (await send(`/${method}`, { method: "POST", headers, body })).json()) as T;
}

/** Read a guest's file as root. With `limit`, read only so many bytes of it. */
export async function readFile(sandbox: Sandbox, path: string, limit?: number): Promise<Blob> {
  const url = withQuery("/files", { path, username: "root" });
  const response = await send(url, { headers: headersFor(sandbox, {}) });
  if (!limit || !response.body) return response.blob();
  // A range would not do, since files under /proc claim to be empty.
  const reader = response.body.getReader();
  const pieces = [];
  for (let size = 0; size < limit; ) {
    const { value } = await reader.read();
    if (!value) break;
    pieces.push(value);
    size += value.length;
  }
  await reader.cancel();
  return new Blob(pieces).slice(0, limit);
}

function framed(message: object): Blob {
  const content = new TextEncoder().encode(JSON.stringify(message));
  const header = new DataView(new ArrayBuffer(HEADER_BYTES));
  header.setUint32(1, content.length);
  return new Blob([header, content]);
}

/** Start a command or connect to one, and yield its events until the stream ends. */
export async function* processEvents(
  sandbox: Sandbox,
  method: "Start" | "Connect",
  message: object,
  signal: AbortSignal,
): AsyncGenerator<ProcessEvent> {
  const headers = headersFor(sandbox, { "Content-Type": "application/connect+json" });
  const init = { method: "POST", headers, body: framed(message), signal };
  const reader = (await send(`/process.Process/${method}`, init)).body?.getReader();
  let buffer = new Uint8Array();
  for (let piece = await reader?.read(); piece?.value; piece = await reader?.read()) {
    buffer = new Uint8Array(await new Blob([buffer, piece.value]).arrayBuffer());
    while (buffer.length >= HEADER_BYTES) {
      const header = new DataView(buffer.buffer, buffer.byteOffset);
      const end = HEADER_BYTES + header.getUint32(1);
      if (buffer.length < end) break;
      const content = JSON.parse(new TextDecoder().decode(buffer.subarray(HEADER_BYTES, end)));
      if (content.error) throw new Error(content.error.message);
      if (header.getUint8(0) & END_OF_STREAM) return;
      buffer = buffer.subarray(end);
      yield content.event;
    }
  }
  throw new Error("The connection to the sandbox broke.");
}
