/** The view that compares the files of two snapshots or sandboxes. */

import { parsePatch } from "diff";
import { Link } from "wouter-preact";
import { useAddress } from "../address";
import { type Api, useApi, withQuery } from "../api";
import { Badge, Empty, Heading, Loaded } from "../components/parts";
import { counted, visible } from "../format";

const MAX_PATHS = 1000;
const MAX_LINES = 5000;
const TONES = { added: "good", removed: "bad", modified: "info" } as const;

interface Row {
  kind: "hunk" | "added" | "removed" | "same";
  before?: number;
  after?: number;
  text: string;
}

function rowsOf(patch: string): Row[] {
  const rows: Row[] = [];
  for (const hunk of parsePatch(patch).flatMap((file) => file.hunks)) {
    let [before, after] = [hunk.oldStart, hunk.newStart];
    rows.push({ kind: "hunk", text: `@@ line ${after}` });
    for (const text of hunk.lines) {
      if (text[0] === "+") rows.push({ kind: "added", after: after++, text });
      else if (text[0] === "-") rows.push({ kind: "removed", before: before++, text });
      else if (text[0] === "\\") rows.push({ kind: "hunk", text });
      else rows.push({ kind: "same", before: before++, after: after++, text });
    }
  }
  return rows;
}

function Patch({ url }: { url: string }) {
  return (
    <Loaded from={useApi<Api["Patch"]>(url)}>
      {({ patch }) => {
        const rows = rowsOf(patch);
        if (!rows.length) {
          return (
            <Empty title="No line of text has changed here">
              The file is binary or empty, is part of <code>.git</code>, or has only another mode.
            </Empty>
          );
        }
        return (
          <div class="table diff">
            <table>
              <tbody>
                {rows.slice(0, MAX_LINES).map((row) => (
                  <tr class={row.kind}>
                    <td>{row.before}</td>
                    <td>{row.after}</td>
                    <td>{visible(row.text)}</td>
                  </tr>
                ))}
              </tbody>
            </table>
            {rows.length > MAX_LINES && (
              <p class="muted">
                These are the first {MAX_LINES} lines. <code>aenv diff --patch</code> gives all.
              </p>
            )}
          </div>
        );
      }}
    </Loaded>
  );
}

function Changes({ changes }: { changes: Api["ChangedPath"][] }) {
  const address = useAddress();
  const files = changes.filter((each) => each.type !== "directory");
  if (!files.length) return <Empty title="No file differs">Try another path, or pair.</Empty>;
  const first = files.find((each) => !/\.pyc$|\/\.git\//.test(each.path)) ?? files[0];
  const file = address.get("file") || first?.path;
  const sides = { from: address.get("from"), to: address.get("to") };
  return (
    <div class="comparison">
      <nav class="card paths" aria-label="Changed files">
        <h2>{counted(files.length, "changed file")}</h2>
        {files.slice(0, MAX_PATHS).map(({ path, change }) => (
          <Link href={address.linkTo({ file: path })} aria-current={path === file && "page"}>
            <code>{visible(path)}</code>
            <Badge tone={TONES[change]}>{change}</Badge>
          </Link>
        ))}
        {files.length > MAX_PATHS && <p class="muted">Narrow the path to see the others.</p>}
      </nav>
      <div>
        <Patch url={withQuery("/snapshot-patch", { ...sides, path: file })} />
      </div>
    </div>
  );
}

/** The files that differ, and the lines that differ in one of them. */
export function Compare() {
  const address = useAddress();
  const [from, to, path] = ["from", "to", "path"].map(address.get);
  const url = from && to ? withQuery("/snapshot-diff", { from, to, path }) : null;
  const changes = useApi<Api["ChangedPath"][]>(url);

  function compare(event: SubmitEvent) {
    event.preventDefault();
    const fields = [...new FormData(event.currentTarget as HTMLFormElement)];
    const trimmed = fields.map(([name, value]) => [name, String(value).trim()]);
    address.go({ ...Object.fromEntries(trimmed), file: null });
  }

  const field = (name: string, label: string, placeholder: string) => (
    <label class="field">
      {label}
      <input name={name} defaultValue={address.get(name)} placeholder={placeholder} />
    </label>
  );
  return (
    <>
      <Heading title="Compare">
        <Link class="button" href={withQuery("/tree", { selected: to })}>
          Back to the tree
        </Link>
      </Heading>
      <form class="toolbar sides" key={url} onSubmit={compare}>
        {field("from", "From", "A snapshot or a sandbox")}
        {field("to", "To", "A snapshot or a sandbox")}
        {field("path", "Under the path", "/")}
        <button type="submit">Compare</button>
      </form>
      {url ? (
        <Loaded from={changes}>{(found) => <Changes changes={found} />}</Loaded>
      ) : (
        <Empty title="Choose two sides">Name them above, or mark one in the tree.</Empty>
      )}
    </>
  );
}
