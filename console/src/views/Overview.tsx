/** The view that answers whether a run is healthy. */

import { Link } from "wouter-preact";
import { useAddress } from "../address";
import { type Api, useApi, withQuery } from "../api";
import { Plot } from "../components/Plot";
import {
  Badge,
  Card,
  Empty,
  FaultBadge,
  Heading,
  Loaded,
  Meter,
  Notice,
  Table,
  Tabs,
} from "../components/parts";
import { bytes, counted, duration, sum, visible, words } from "../format";

const SPANS = { "10m": 600, "1h": 3600, "6h": 6 * 3600, "24h": 24 * 3600 };
const POOLS = {
  warm: "warm",
  staged: "staged",
  paused: "of paused sandboxes",
  used: "for reuse",
  berths: "spare networks",
  missing: "still to make",
};

type Summary = Api["RunSummary"];

function endedWith(filter: { fault?: string; reason?: string }): string {
  return withQuery("/sandboxes", { state: "ended", ...filter });
}

function Verdict({ summary }: { summary: Summary }) {
  const lost = sum(summary.intervals, (each) => each.platformEndings);
  const unknown = sum(summary.intervals, (each) => each.unknownEndings);
  const failed = sum(summary.intervals, (each) => each.failedStarts);
  const silent = summary.silentNodes;
  if (!lost && !unknown && !failed && !silent.length) {
    return <Notice tone="good">No start failed in this time, and no sandbox was lost.</Notice>;
  }
  const some = (count: number) => counted(count, "sandbox", "sandboxes");
  return (
    <Notice tone={lost || silent.length ? "bad" : "warn"}>
      {lost > 0 && (
        <Link href={endedWith({ fault: "platform" })}>
          {some(lost)} ended through the platform's fault.
        </Link>
      )}
      {unknown > 0 && (
        <Link href={endedWith({ fault: "unknown" })}>
          {some(unknown)} ended, and the fault is unknown.
        </Link>
      )}
      {failed > 0 && <span>{counted(failed, "start")} failed, or found no room or quota.</span>}
      {silent.length > 0 && <span>These nodes do not answer: {silent.join(", ")}.</span>}
    </Notice>
  );
}

function Figures({ summary }: { summary: Summary }) {
  const starts = sum(summary.intervals, (each) => each.starts);
  const waited = sum(summary.intervals, (each) => each.totalWaitSeconds);
  const figures: [string, string | number, string?][] = [
    ["Running", summary.running, "/sandboxes?state=running"],
    ["Of those, hibernating", summary.hibernating],
    ["Paused", summary.paused, "/sandboxes?state=paused"],
    ["Starts", starts],
    ["Mean wait", starts ? duration(waited / starts) : "–"],
    ["Ended", sum(summary.endings, (each) => each.count), endedWith({})],
  ];
  return (
    <dl class="figures">
      {figures.map(([name, value, href]) => (
        <div class="card">
          <dt>{name}</dt>
          <dd>
            {href ? <Link href={href}>{value.toLocaleString()}</Link> : value.toLocaleString()}
          </dd>
        </div>
      ))}
    </dl>
  );
}

function History({ summary }: { summary: Summary }) {
  const { intervals, endings } = summary;
  const column = (value: (interval: Api["Interval"]) => number | null) => intervals.map(value);
  const times = intervals.map((each) => each.timestampUnix);
  const each = `every ${duration((times[1] ?? 0) - (times[0] ?? 0))}`;
  return (
    <div class="cards">
      <Card title={`Starts, ${each}`}>
        <Plot
          times={times}
          series={[
            { label: "Started", colour: "blue", values: column((it) => it.starts) },
            { label: "Failed", colour: "red", values: column((it) => it.failedStarts) },
          ]}
        />
      </Card>
      <Card title="Wait for a start">
        <Plot
          times={times}
          format={duration}
          series={[
            {
              label: "Longest",
              colour: "amber",
              values: column((it) => (it.starts ? it.longestWaitSeconds : null)),
            },
            {
              label: "Mean",
              colour: "blue",
              values: column((it) => (it.starts ? it.totalWaitSeconds / it.starts : null)),
            },
          ]}
        />
      </Card>
      <Card title={`Endings by fault, ${each}`}>
        <Plot
          times={times}
          series={[
            { label: "Workload", colour: "grey", values: column((it) => it.workloadEndings) },
            { label: "Unknown", colour: "amber", values: column((it) => it.unknownEndings) },
            { label: "Platform", colour: "red", values: column((it) => it.platformEndings) },
          ]}
        />
      </Card>
      <Card title="Endings by reason">
        {endings.length ? (
          <Table columns={["Reason", "Fault", "Sandboxes"]}>
            {endings.map(({ reason, fault, count }) => (
              <tr>
                <td>
                  <Link href={endedWith({ reason, fault: fault ?? "unknown" })}>
                    {words(reason)}
                  </Link>
                </td>
                <td>
                  <FaultBadge fault={fault} />
                </td>
                <td>{count.toLocaleString()}</td>
              </tr>
            ))}
          </Table>
        ) : (
          <Empty title="No sandbox ended in this time">Choose a longer time to look further.</Empty>
        )}
      </Card>
    </div>
  );
}

// A node that has only just joined has reported only its ID.
type Node = Partial<Api["NodeInfo"]>;

function NodeRow({ node }: { node: Node }) {
  const { metrics, pools = {} } = node;
  const disk = metrics?.disks[0];
  const usage = (label: string, used: number, limit: number) => (
    <Meter label={label} used={used} limit={limit}>
      {bytes(used)} of {bytes(limit)}
    </Meter>
  );
  const ready = Object.entries(POOLS).filter(([kind]) => pools[kind]);
  return (
    <tr>
      <td title={node.id}>
        {visible(node.host ?? "")} {node.id !== node.host && <code class="muted">{node.id}</code>}
      </td>
      <td>
        <Badge tone={node.status === "ready" ? "good" : "warn"}>{node.status}</Badge>
      </td>
      <td>{node.sandboxCount?.toLocaleString()}</td>
      <td>{node.admission?.waiting}</td>
      <td>
        {metrics && (
          <Meter label="CPU" used={metrics.cpuPercent} limit={100}>
            {metrics.cpuPercent}% of {metrics.cpuCount}
          </Meter>
        )}
      </td>
      <td>{metrics && usage("Memory", metrics.memoryUsedBytes, metrics.memoryTotalBytes)}</td>
      <td>{disk && usage("Disk", disk.usedBytes, disk.totalBytes)}</td>
      <td class="wraps muted">
        {ready.map(([kind, name]) => `${pools[kind]} ${name}`).join(", ") || "empty"}
      </td>
    </tr>
  );
}

function Nodes() {
  const columns = ["Node", "Status", "Running", "Queued", "CPU", "Memory", "Disk", "Pools"];
  return (
    <Card title="Nodes">
      <Loaded from={useApi<Node[]>("/nodes", 10)}>
        {(nodes) =>
          nodes.length ? (
            <Table columns={columns}>
              {nodes.map((node) => (
                <NodeRow key={node.id} node={node} />
              ))}
            </Table>
          ) : (
            <Empty title="No node has joined">
              Start <code>aenv serve</code> with this gateway's database and key.
            </Empty>
          )
        }
      </Loaded>
    </Card>
  );
}

/** Counts, plots and endings of the key's sandboxes. The operator also sees the nodes. */
export function Overview({ isOperator }: { isOperator: boolean }) {
  const address = useAddress();
  const spans = Object.entries(SPANS);
  const seconds = spans.find(([name]) => name === address.get("span"))?.[1] ?? SPANS["1h"];
  const summary = useApi<Summary>(`/summary?seconds=${seconds}`, Math.max(5, seconds / 720));
  return (
    <>
      <Heading title="Overview">
        <Tabs
          small
          label="Time"
          tabs={spans.map(([span, own]) => [span, address.linkTo({ span }), own === seconds])}
        />
      </Heading>
      <Loaded from={summary}>
        {(data) => {
          const hasStarts = data.intervals.some((each) => each.starts + each.failedStarts);
          const isUsed = hasStarts || data.running + data.paused + data.endings.length > 0;
          return isUsed || data.silentNodes.length ? (
            <>
              <Verdict summary={data} />
              <Figures summary={data} />
              <History summary={data} />
            </>
          ) : (
            <Empty title="Nothing has run in this time">
              Start a sandbox with <code>aenv start base</code>, or with{" "}
              <code>Sandbox.create()</code> of E2B's SDK.
            </Empty>
          );
        }}
      </Loaded>
      {isOperator && <Nodes />}
    </>
  );
}
