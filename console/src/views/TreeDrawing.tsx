/** The drawing of the tree. Only the part in sight is in the page, so its size does not matter. */

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { labelsOf } from "../components/labels";
import { Badge } from "../components/parts";
import { visible } from "../format";
import { BOX, type Item, type Layout, type Placed } from "./treeModel";

interface Props {
  layout: Layout;
  zoom: number;
  selected: Placed | undefined;
  select: (id: string) => void;
}

function stateOf({ kind, live, ending }: Item): string {
  if (kind !== "sandbox") return kind;
  return live?.state ?? (ending?.fault === "platform" ? "lost" : "ended");
}

/** Say what an item is, and which of its labels its parent does not have. */
function captionOf({ data, parent }: Placed): string {
  const inherited = labelsOf(parent?.data.metadata ?? {});
  const isOwn = (label: string) => !inherited.includes(label) && !/^(score|reward)=/.test(label);
  const group = data.group ? [`${data.group.member} in ${data.group.name}`] : [];
  const what = data.kind === "origin" ? "deleted, or not listed" : stateOf(data);
  return [what, ...group, ...labelsOf(data.metadata).filter(isOwn)].join(" · ");
}

function neighbourOf(node: Placed, key: string, nodes: Placed[]): Placed | undefined {
  if (key === "ArrowLeft") return node.depth > 1 ? (node.parent ?? undefined) : undefined;
  if (key === "ArrowRight") return node.children?.[0];
  // The nodes are in the order of their depth, and then from the top down.
  const next = nodes[nodes.indexOf(node) + (key === "ArrowDown" ? 1 : -1)];
  return next?.depth === node.depth ? next : undefined;
}

function edgeTo(node: Placed, parent: Placed): string {
  const [from, to] = [parent.x + BOX.width, node.x];
  const [start, end] = [parent.y + BOX.height / 2, node.y + BOX.height / 2];
  return `M${from},${start}H${(from + to) / 2}V${end}H${to}`;
}

/** The tree, which scrolls, and in which the arrow keys move the selection. */
export function TreeDrawing({ layout, zoom, selected, select }: Props) {
  const scroller = useRef<HTMLDivElement>(null);
  const [sight, setSight] = useState(new DOMRect());
  const latest = useRef({ zoom, focus: selected ?? layout.nodes[0] });
  latest.current = { zoom, focus: selected ?? layout.nodes[0] };

  const look = useRef(() => {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = scroller.current as HTMLElement;
    const parts = [scrollLeft, scrollTop, clientWidth, clientHeight];
    setSight(new DOMRect(...parts.map((part) => part / latest.current.zoom)));
  }).current;
  useLayoutEffect(() => {
    const observer = new ResizeObserver(look);
    observer.observe(scroller.current as HTMLElement);
    return () => observer.disconnect();
  }, [look]);

  // A refresh must not take the view from where the user has scrolled it, so only these two do.
  const focusId = latest.current.focus?.data.id;
  useLayoutEffect(() => {
    const [element, { focus }] = [scroller.current as HTMLElement, latest.current];
    if (!focus || !focusId) return;
    const isInSight = (start: number, size: number, scrolled: number, room: number) =>
      start * zoom >= scrolled && (start + size) * zoom <= scrolled + room;
    if (!isInSight(focus.x, BOX.width, element.scrollLeft, element.clientWidth)) {
      element.scrollLeft = (focus.x + BOX.width / 2) * zoom - element.clientWidth / 2;
    }
    if (!isInSight(focus.y, BOX.height, element.scrollTop, element.clientHeight)) {
      element.scrollTop = (focus.y + BOX.height / 2) * zoom - element.clientHeight / 2;
    }
    look();
  }, [focusId, zoom, look]);

  function move(event: KeyboardEvent) {
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    const next = selected ? neighbourOf(selected, event.key, layout.nodes) : layout.nodes[0];
    if (next) select(next.data.id);
  }

  const spansSight = (first: Placed, second: Placed) =>
    second.x + BOX.width >= sight.left &&
    first.x <= sight.right &&
    Math.max(first.y, second.y) + BOX.height >= sight.top &&
    Math.min(first.y, second.y) <= sight.bottom;
  const edges = layout.nodes.flatMap((node) =>
    node.depth > 1 && node.parent && spansSight(node.parent, node) ? edgeTo(node, node.parent) : [],
  );
  const group = selected?.data.group?.name;
  return (
    <div
      class="drawing"
      ref={scroller}
      role="tree"
      aria-label="Snapshots and sandboxes. The arrow keys move between them."
      aria-activedescendant={selected && "selected-item"}
      tabIndex={0}
      onScroll={look}
      onKeyDown={move}
    >
      <div style={{ width: layout.width, height: layout.height, zoom }}>
        <svg
          aria-hidden="true"
          style={{ left: sight.x, top: sight.y, width: sight.width, height: sight.height }}
          viewBox={`${sight.x} ${sight.y} ${sight.width} ${sight.height}`}
        >
          <path d={edges.join("")} />
        </svg>
        {layout.nodes
          .filter((node) => node === selected || spansSight(node, node))
          .map((node) => {
            const { data, x, y } = node;
            const kin = group && data.group?.name === group ? "kin" : "";
            return (
              // biome-ignore lint/a11y: the tree as a whole has the focus and takes the keys
              <div
                key={data.id}
                id={node === selected ? "selected-item" : undefined}
                class={`item ${stateOf(data)} ${kin}`}
                role="treeitem"
                aria-level={node.depth}
                aria-selected={node === selected}
                style={{ left: x, top: y, width: BOX.width, height: BOX.height }}
                onClick={() => select(data.id)}
              >
                <div>
                  <strong>{visible(data.title)}</strong>
                  {data.score && <Badge tone={data.score.tone}>{visible(data.score.text)}</Badge>}
                </div>
                <small>{visible(captionOf(node))}</small>
              </div>
            );
          })}
      </div>
    </div>
  );
}
