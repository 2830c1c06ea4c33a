/** The view that shows where branches parted, and acts on a snapshot or a sandbox in it. */

import { useMemo, useState } from "preact/hooks";
import { Link, useLocation } from "wouter-preact";
import { useAddress } from "../address";
import { type Api, change, metadataFilter, path, read, useApi, usePolled, withQuery } from "../api";
import { LifetimeField, lifetimeOf, SandboxActions } from "../components/actions";
import { ask, Field, tell, tellError } from "../components/dialogs";
import { LabelFilter, Labels, labelsOf } from "../components/labels";
import { Empty, Facts, Heading, Loaded, SandboxLink, Time } from "../components/parts";
import { counted, visible } from "../format";
import { TreeDrawing } from "./TreeDrawing";
import { type Item, type Layout, layOut, type Placed, type Sources } from "./treeModel";

const POLL_SECONDS = 5;
// So many of the newest live sandboxes are drawn, and as many ended ones.
const MAX_SANDBOXES = 99;
const ZOOM = { least: 0.25, most: 1, step: Math.SQRT2 };

/** Read the newest sandboxes, and also the one with this ID, and where each comes from. */
async function readSandboxes(labels: string[], id: string) {
  async function list<T>(url: string): Promise<T[]> {
    const newest = withQuery(url, { metadata: metadataFilter(labels), limit: MAX_SANDBOXES });
    const urls = id ? [withQuery(url, { idPrefix: id }), newest] : [newest];
    return (await Promise.all(urls.map(read<T[]>))).flatMap((answer) => answer.body).reverse();
  }
  // In this order, a sandbox that ends meanwhile is in both lists, and not in neither.
  const live = await list<Api["ListedSandbox"]>("/v2/sandboxes");
  const ended = await list<Api["EndingInfo"]>("/endings");
  const ids = [...new Set([...ended, ...live].map((each) => each.sandboxID))];
  const url = withQuery("/sandbox-origins", { sandbox_ids: ids.join(",") });
  return { live, ended, origins: (await read<Api["OriginInfo"][]>(url)).body };
}

/** Ask how long a new sandbox of a template or a snapshot is to run, and start it. */
export function askToStart(reference: string, navigate: (to: string) => void): void {
  ask({
    title: `Start a sandbox from ${reference}`,
    body: <LifetimeField />,
    confirm: "Start",
    async run(form) {
      const body = { templateID: reference, timeout: lifetimeOf(form) };
      const made = await change<Api["SandboxHandle"]>("POST", "/v2/sandboxes", body);
      navigate(path`/sandboxes/${made.sandboxID}`);
    },
  });
}

function askToRewind(snapshot: Placed) {
  const candidates = snapshot.descendants().flatMap(({ data }) => (data.live ? data.id : []));
  ask({
    title: `Rewind a sandbox to ${snapshot.data.title}?`,
    body: (
      <>
        <Field
          label="The sandbox's ID"
          name="id"
          list="candidates"
          defaultValue={candidates.length === 1 ? candidates[0] : ""}
          required
        />
        <datalist id="candidates">
          {candidates.map((id) => (
            <option value={id} />
          ))}
        </datalist>
        <p>It keeps its ID. Its present memory and files are lost, unless a snapshot has them.</p>
      </>
    ),
    confirm: "Rewind",
    destroys: true,
    async run(form) {
      const id = String(form.get("id")).trim();
      await change("POST", path`/sandboxes/${id}/rewind`, { snapshotID: snapshot.data.id });
      tell(`Rewound ${id}.`);
    },
  });
}

async function askToPrune(snapshot: Item) {
  const prune = (dryRun: boolean) =>
    change<Api["Pruned"]>("POST", "/snapshot-tree/prune", { snapshotID: snapshot.id, dryRun });
  const doomed = counted((await prune(true)).deleted.length, "snapshot");
  ask({
    title: `Delete ${doomed}?`,
    body: (
      <p>
        This deletes <code>{visible(snapshot.title)}</code> and every snapshot that descends from
        it, also those that a filter hides. Sandboxes go on running.
      </p>
    ),
    confirm: "Delete",
    destroys: true,
    run: async () => tell(`Deleted ${counted((await prune(false)).deleted.length, "snapshot")}.`),
  });
}

function Comparing({ node }: { node: Placed }) {
  const address = useAddress();
  const { id, kind, live } = node.data;
  if (kind === "sandbox" && !live) return null;
  const from = address.get("from");
  const earlier = node.ancestors().find((it) => it !== node && it.data.kind !== "sandbox");
  const link = (text: string, old: string) => (
    <Link class="button" href={withQuery("/tree/compare", { from: old, to: id })}>
      {text}
    </Link>
  );
  return (
    <div class="controls">
      {from && from !== id && link("Compare with the marked one", from)}
      {earlier?.parent && link("Show what changed", earlier.data.id)}
      <button type="button" onClick={() => address.go({ from: from === id ? null : id }, true)}>
        {from === id ? "Unmark" : "Mark to compare"}
      </button>
    </div>
  );
}

function Details({ node }: { node: Placed }) {
  const [, navigate] = useLocation();
  const { id, kind, title, metadata, branch, live, ending, group } = node.data;
  const button = (name: string, act: () => void, style = "") => (
    <button type="button" class={style} onClick={act}>
      {name}
    </button>
  );
  return (
    <aside class="card details" aria-label="The selection">
      <h2>{kind === "sandbox" ? <SandboxLink id={id} /> : visible(title)}</h2>
      <Facts
        facts={{
          Reference: branch && <code>{visible(id)}</code>,
          Taken: branch && <Time at={branch.createdAt} />,
          "Taken from": branch?.sandboxID && <SandboxLink id={branch.sandboxID} />,
          "Live sandboxes": branch?.sandboxes.length,
          State: live?.state,
          "Why it ended": ending && visible(ending.message),
          Group: group && visible(`${group.member} in ${group.name}`),
          Metadata: labelsOf(metadata).length > 0 && <Labels metadata={metadata} />,
        }}
      />
      <Comparing node={node} />
      <div class="controls">
        {live && <SandboxActions sandboxes={[live]} />}
        {kind !== "sandbox" && button("Start a sandbox", () => askToStart(id, navigate), "primary")}
        {branch && button("Rewind", () => askToRewind(node))}
        {branch && button("Prune", () => askToPrune(node.data).catch(tellError), "destructive")}
      </div>
    </aside>
  );
}

function Explorer({ layout, zoom }: { layout: Layout; zoom: number }) {
  const address = useAddress();
  const selected = layout.nodes.find((node) => node.data.id === address.get("selected"));
  if (!layout.nodes.length) {
    return address.labels.length || address.get("find") ? (
      <Empty title="Nothing in the tree matches">Remove a filter.</Empty>
    ) : (
      <Empty title="This key has no snapshots or sandboxes yet">
        Start a sandbox, and branch it with <code>aenv snapshot create</code> or{" "}
        <code>aenv fork</code>.
      </Empty>
    );
  }
  const select = (id: string) => address.go({ selected: id }, true);
  return (
    <div class="explorer">
      <TreeDrawing layout={layout} zoom={zoom} selected={selected} select={select} />
      {selected ? (
        <Details node={selected} />
      ) : (
        <aside class="card details muted">
          Select a snapshot or a sandbox to compare, start, rewind or prune it. Every snapshot is
          drawn, with the newest {MAX_SANDBOXES} live and ended sandboxes. Filter by a label to see
          others.
        </aside>
      )}
    </div>
  );
}

/** The tree of the key's own snapshots and sandboxes. */
export function Tree() {
  const address = useAddress();
  const zoom = Math.min(ZOOM.most, Math.max(ZOOM.least, Number(address.get("zoom")) || ZOOM.most));
  // A link can select a sandbox that is not among the newest.
  const [linked] = useState(address.get("selected").match(/^[0-9a-f]{20}$/)?.[0] ?? "");
  const [labels, text] = [JSON.stringify(address.labels), address.get("find")];
  const url = withQuery("/snapshot-tree", { of: address.get("of") });
  const branches = useApi<Api["BranchInfo"][]>(url, POLL_SECONDS);
  const templates = useApi<Api["ListedTemplate"][]>("/v2/templates");
  const load = () => readSandboxes(address.labels, linked);
  const sandboxes = usePolled(`origins ${labels} ${linked}`, load, POLL_SECONDS);
  const layout = useMemo(() => {
    if (!branches.data || !templates.data || !sandboxes.data) return undefined;
    const known = { branches: branches.data, templates: templates.data };
    return layOut({ ...known, ...sandboxes.data } satisfies Sources, JSON.parse(labels), text);
  }, [branches.data, templates.data, sandboxes.data, labels, text]);
  const zoomButton = (name: string, to: number) => (
    <button
      type="button"
      disabled={to < ZOOM.least - 0.01 || to > ZOOM.most + 0.01}
      onClick={() => address.go({ zoom: to.toFixed(2) }, true)}
    >
      {name}
    </button>
  );
  return (
    <>
      <Heading title="Tree" />
      <div class="toolbar">
        <LabelFilter parameter="find" placeholder="key=value, or part of a name or an ID" />
        <div class="controls">
          {zoomButton("Zoom out", zoom / ZOOM.step)}
          {zoomButton("Zoom in", zoom * ZOOM.step)}
        </div>
      </div>
      <Loaded from={{ data: layout, error: branches.error ?? sandboxes.error ?? templates.error }}>
        {(loaded) => <Explorer layout={loaded} zoom={zoom} />}
      </Loaded>
    </>
  );
}
