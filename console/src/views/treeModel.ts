/** Joins snapshots, sandboxes and their origins into one tree, and lays that out. */

import { type HierarchyPointNode, stratify, tree } from "d3-hierarchy";
import { type Api, splitLabel } from "../api";
import type { Tone } from "../components/parts";

/** A box in the drawing. An origin is a template or a snapshot that is no longer there. */
export interface Item {
  id: string;
  parentId: string;
  kind: "template" | "origin" | "snapshot" | "sandbox";
  title: string;
  metadata: Record<string, string>;
  /** The group that it was saved with or belongs to, and its name there. */
  group?: { name: string; member: string };
  score?: { text: string; tone: Tone };
  branch?: Api["BranchInfo"];
  live?: Api["ListedSandbox"];
  ending?: Api["EndingInfo"];
}

export type Placed = HierarchyPointNode<Item>;

/** All that the server has told of the tree. */
export interface Sources {
  branches: Api["BranchInfo"][];
  templates: Api["ListedTemplate"][];
  live: Api["ListedSandbox"][];
  ended: Api["EndingInfo"][];
  origins: Api["OriginInfo"][];
}

export const BOX = { width: 200, height: 48, column: 232, row: 58, margin: 24 };

// It holds the origins together, and is not drawn. No reference has a space in it.
const ROOT = "the root";
const UNKNOWN = "an unknown origin";

function scoreOf(metadata: Item["metadata"], exitCode?: number | null): Item["score"] {
  const text = metadata.score ?? metadata.reward;
  if (text !== undefined) return { text, tone: "info" };
  if (typeof exitCode !== "number") return undefined;
  return exitCode ? { text: "failed", tone: "bad" } : { text: "passed", tone: "good" };
}

function snapshotItem(branch: Api["BranchInfo"], parentId: string): Item {
  const { snapshotID: id, metadata, names } = branch;
  const title = (names[0] ?? id).replace(/:default$/, "");
  // A group's snapshot is one name, with a tag for each member.
  const [name = "", member = ""] = title.split(":");
  const group = "aenv.member" in metadata ? { name, member } : undefined;
  return {
    id,
    parentId,
    kind: "snapshot",
    title,
    metadata,
    group,
    score: scoreOf(metadata),
    branch,
  };
}

function joined({ branches, templates, live, ended, origins }: Sources): Map<string, Item> {
  const items = new Map<string, Item>();
  function origin(reference: string): string {
    const [name = "", tag = "default"] = reference.split(/:(?=[^:/]*$)/);
    const template = templates.find(
      (each) => each.templateID === name || each.names.includes(name),
    );
    const title = `${template?.names[0] ?? name}:${tag}`.replace(/:default$/, "");
    const id = title === UNKNOWN || title.includes(":") ? title : `${title}:default`;
    const kind = template ? "template" : "origin";
    if (!items.has(id)) items.set(id, { id, parentId: ROOT, kind, title, metadata: {} });
    return id;
  }

  const nearestSnapshot = new Map<string, string>();
  for (const branch of branches) {
    const parentId = branch.parentID ?? origin(branch.templateID ?? UNKNOWN);
    items.set(branch.snapshotID, snapshotItem(branch, parentId));
    for (const id of branch.sandboxes) nearestSnapshot.set(id, branch.snapshotID);
  }

  const liveById = new Map(live.map((each) => [each.sandboxID, each]));
  const endedById = new Map(ended.map((each) => [each.sandboxID, each]));
  const originById = new Map(origins.map((each) => [each.sandboxID, each]));
  const metadataOf = (id: string) => (endedById.get(id) ?? liveById.get(id))?.metadata ?? {};
  for (const { sandboxID: id, snapshotID, parentID, gradeExitCode } of origins) {
    const [ending, metadata] = [endedById.get(id), metadataOf(id)];
    if ("agentenv-grader-of" in metadata) continue;
    // A parent that has since moved on to another snapshot no longer shows where they parted.
    const parent = originById.get(parentID ?? "");
    const parentId =
      parent?.snapshotID === snapshotID
        ? parent.sandboxID
        : (items.get(snapshotID ?? "")?.id ??
          nearestSnapshot.get(id) ??
          origin(snapshotID ?? UNKNOWN));
    const sandbox = ending ? undefined : liveById.get(id);
    const score = scoreOf(metadata, gradeExitCode);
    const own = { metadata, score, group: sandbox?.group, live: sandbox, ending };
    items.set(id, { id, parentId, kind: "sandbox", title: id, ...own });
  }
  return items;
}

function withAncestors(items: Map<string, Item>, isWanted: (item: Item) => boolean): Item[] {
  const kept = new Set<Item>();
  for (const wanted of [...items.values()].filter(isWanted)) {
    let item: Item | undefined = wanted;
    for (; item && !kept.has(item); item = items.get(item.parentId)) kept.add(item);
  }
  return [...items.values()].filter((item) => kept.has(item));
}

/** Lay out the items that have all the labels and the text, with their ancestors. */
export function layOut(sources: Sources, labels: string[], text: string) {
  const pairs = labels.map(splitLabel);
  const all = joined(sources);
  const items = withAncestors(
    all,
    (item) =>
      pairs.every(([key, value]) => item.metadata[key] === value) &&
      (item.id.includes(text) || item.title.includes(text)),
  );
  const root: Item = { id: ROOT, parentId: "", kind: "origin", title: "", metadata: {} };
  const parentIdOf = (item: Item) => (all.has(item.parentId) ? item.parentId : ROOT);
  const hierarchy = stratify<Item>().parentId((item) => (item === root ? null : parentIdOf(item)));
  const layout = tree<Item>()
    .nodeSize([BOX.row, BOX.column])
    .separation((first, second) => (first.parent === second.parent ? 1 : 1.25));
  const nodes = layout(hierarchy([root, ...items]))
    .descendants()
    .slice(1);
  // d3 grows a tree downwards from its middle. This one grows rightwards from the top left corner.
  const top = nodes.reduce((least, node) => Math.min(least, node.x), Number.POSITIVE_INFINITY);
  let [width, height] = [0, 0];
  for (const node of nodes) {
    [node.x, node.y] = [node.y - BOX.column + BOX.margin, node.x - top + BOX.margin];
    width = Math.max(width, node.x + BOX.width + BOX.margin);
    height = Math.max(height, node.y + BOX.height + BOX.margin);
  }
  return { nodes, width, height };
}

export type Layout = ReturnType<typeof layOut>;
