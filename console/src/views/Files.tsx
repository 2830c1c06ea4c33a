/** The browser of a running sandbox's files. It reads them as root, and changes nothing. */

import { Link } from "wouter-preact";
import { useAddress } from "../address";
import { type Api, usePolled } from "../api";
import { tellError } from "../components/dialogs";
import { Empty, Loaded, Table, Time } from "../components/parts";
import { bytes, visible } from "../format";
import { call, readFile } from "../guest";

type Sandbox = Api["SandboxInfo"];

interface Entry {
  name: string;
  path: string;
  type?: "FILE_TYPE_FILE" | "FILE_TYPE_DIRECTORY";
  size: string;
  permissions: string;
  owner: string;
  modifiedTime: string;
  symlinkTarget?: string;
}

interface Opened {
  entry: Entry;
  children?: Entry[];
  text?: string;
}

const MAX_SHOWN_BYTES = 256 * 1024;
const MAX_SHOWN_ENTRIES = 1000;
// A download passes through the browser's memory.
const MAX_DOWNLOAD_BYTES = 256 * 2 ** 20;

const isDirectory = (entry: Entry) => entry.type === "FILE_TYPE_DIRECTORY";

async function open(sandbox: Sandbox, path: string): Promise<Opened> {
  // With no path, this finds the working directory of the sandbox's own user.
  const user = path && "root";
  const stat = "filesystem.Filesystem/Stat";
  const { entry } = await call<{ entry: Entry }>(sandbox, stat, { path }, user);
  if (isDirectory(entry)) {
    const list = "filesystem.Filesystem/ListDir";
    const found = await call<{ entries: Entry[] }>(sandbox, list, { path: entry.path }, "root");
    const order = (first: Entry, second: Entry) =>
      Number(isDirectory(second)) - Number(isDirectory(first)) ||
      first.name.localeCompare(second.name);
    return { entry, children: found.entries.sort(order) };
  }
  // Reading a pipe or a device could take data from the rollout, or never end.
  if (!entry.type) return { entry };
  return { entry, text: await (await readFile(sandbox, entry.path, MAX_SHOWN_BYTES + 1)).text() };
}

async function download(sandbox: Sandbox, entry: Entry) {
  const content = await readFile(sandbox, entry.path, MAX_DOWNLOAD_BYTES + 1);
  if (content.size > MAX_DOWNLOAD_BYTES) {
    throw new Error(`The file has over ${bytes(MAX_DOWNLOAD_BYTES)}. Fetch it with aenv download.`);
  }
  // A blob's URL is in the console's origin, so it must never have a type that a browser runs.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: entry.name }).click();
  URL.revokeObjectURL(href);
}

function Breadcrumbs({ path }: { path: string }) {
  const address = useAddress();
  const names = path.split("/").filter(Boolean);
  return (
    <nav class="breadcrumbs mono" aria-label="Path">
      <Link href={address.linkTo({ path: "/" })} aria-label="The root directory">
        /
      </Link>
      {names.map((name, at) => (
        <Link href={address.linkTo({ path: `/${names.slice(0, at + 1).join("/")}` })}>
          {visible(name)}
        </Link>
      ))}
    </nav>
  );
}

function Directory({ entries }: { entries: Entry[] }) {
  const address = useAddress();
  if (!entries.length) return <Empty title="This directory is empty">Go up with its path.</Empty>;
  return (
    <>
      <Table columns={["Name", "Size", "Mode", "Owner", "Modified"]}>
        {entries.slice(0, MAX_SHOWN_ENTRIES).map((entry) => (
          <tr key={entry.path}>
            <td class="wraps mono">
              <Link href={address.linkTo({ path: entry.path })}>
                {visible(entry.name)}
                {isDirectory(entry) && "/"}
              </Link>
              {entry.symlinkTarget && <span class="muted"> → {visible(entry.symlinkTarget)}</span>}
            </td>
            <td>{!isDirectory(entry) && bytes(Number(entry.size))}</td>
            <td class="mono">{entry.permissions}</td>
            <td>{visible(entry.owner)}</td>
            <td>
              <Time at={entry.modifiedTime} />
            </td>
          </tr>
        ))}
      </Table>
      {entries.length > MAX_SHOWN_ENTRIES && (
        <p class="muted">
          These are the first {MAX_SHOWN_ENTRIES} of {entries.length}. The terminal lists all.
        </p>
      )}
    </>
  );
}

function Content({ text }: { text: string | undefined }) {
  if (text === undefined) {
    return <Empty title="This is no regular file">Look at it in the terminal.</Empty>;
  }
  if (!text) return <Empty title="This file is empty">Go up with its path.</Empty>;
  if (text.includes("\0")) return <Empty title="This file is binary">Download it instead.</Empty>;
  return (
    <>
      {new Blob([text]).size > MAX_SHOWN_BYTES && (
        <p class="muted">These are the first {bytes(MAX_SHOWN_BYTES)}. Download it for the rest.</p>
      )}
      <pre class="file">{visible(text.replaceAll("\r\n", "\n"))}</pre>
    </>
  );
}

/** The directory or the file that the address names. */
export function Files({ sandbox }: { sandbox: Sandbox }) {
  const path = useAddress().get("path");
  const opened = usePolled(`file ${sandbox.sandboxID} ${path}`, () => open(sandbox, path), 10);
  const entry = opened.data?.entry;
  return (
    <>
      <div class="toolbar">
        <Breadcrumbs path={entry?.path ?? path} />
        {entry?.type === "FILE_TYPE_FILE" && (
          <button type="button" onClick={() => download(sandbox, entry).catch(tellError)}>
            Download
          </button>
        )}
      </div>
      <Loaded from={opened}>
        {({ children, text }) =>
          children ? <Directory entries={children} /> : <Content text={text} />
        }
      </Loaded>
    </>
  );
}
