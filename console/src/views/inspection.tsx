/** The tabs that only read from a sandbox: its metrics, processes, logs and ports. */

import { useAddress } from "../address";
import { type Api, path, useApi, usePolled, withQuery } from "../api";
import { Plot } from "../components/Plot";
import { Card, Empty, Loaded, Notice, Table, Time } from "../components/parts";
import { bytes, duration, output, visible } from "../format";
import { readFile } from "../guest";

type Props = { sandbox: Api["SandboxInfo"] };

const MAX_PROCESSES = 500;
const MAX_LOG_LINES = 1000;
const MAX_SOCKET_TABLE_BYTES = 1 << 20;
const ENVD_PORT = 49983;
// In /proc/net/tcp: a row's number, its local address and port, the remote one, and LISTEN.
const LISTENING = /^\s*\d+: [0-9A-F]+:([0-9A-F]{4}) \S+ 0A /gm;

/** Plots of a guest's use of CPU, memory and disk. */
export function Metrics({ sandbox }: Props) {
  const url = path`/sandboxes/${sandbox.sandboxID}/metrics`;
  return (
    <Loaded from={useApi<Api["MetricSample"][]>(url, 5)}>
      {(samples) => {
        const last = samples.at(-1);
        if (!last) return <Empty title="There are no samples yet">Wait a few seconds.</Empty>;
        const times = samples.map((each) => Date.parse(each.timestamp) / 1000);
        const plot = (field: "cpuUsedPct" | "memUsed" | "diskUsed", format = bytes) => (
          <Plot
            times={times}
            format={format}
            series={[{ label: "Used", colour: "blue", values: samples.map((it) => it[field]) }]}
          />
        );
        return (
          <div class="cards">
            <Card title={`CPU, of ${last.cpuCount}`}>
              {plot("cpuUsedPct", (share) => `${Number(share.toFixed(1))}%`)}
            </Card>
            <Card title={`Memory, of ${bytes(last.memTotal)}`}>{plot("memUsed")}</Card>
            <Card title={`Disk, of ${bytes(last.diskTotal)}`}>{plot("diskUsed")}</Card>
          </div>
        );
      }}
    </Loaded>
  );
}

/** A guest's processes, those that have used the most CPU first. */
export function Processes({ sandbox }: Props) {
  const url = path`/sandboxes/${sandbox.sandboxID}/processes`;
  return (
    <Loaded from={useApi<Api["ProcessInfo"][]>(url, 5)}>
      {(processes) => (
        <>
          <Table columns={["PID", "Parent", "State", "CPU time", "Memory", "Command"]}>
            {processes
              .toSorted((first, second) => second.cpuSeconds - first.cpuSeconds)
              .slice(0, MAX_PROCESSES)
              .map((process) => (
                <tr key={process.pid}>
                  <td>{process.pid}</td>
                  <td>{process.ppid}</td>
                  <td>{visible(process.state)}</td>
                  <td>{duration(process.cpuSeconds)}</td>
                  <td>{bytes(process.rssBytes)}</td>
                  <td class="wraps mono">{visible(process.command)}</td>
                </tr>
              ))}
          </Table>
          {processes.length > MAX_PROCESSES && (
            <p class="muted">
              These are the {MAX_PROCESSES} busiest of {processes.length} processes.
            </p>
          )}
        </>
      )}
    </Loaded>
  );
}

/** Lines of a log, each with its time. */
export function LogLines(props: {
  lines: { timestamp: string; level: string; message: string }[];
}) {
  return (
    <ol class="log">
      {props.lines.map((line) => (
        <li class={line.level}>
          <Time at={line.timestamp} />
          <span>{output(line.message)}</span>
        </li>
      ))}
    </ol>
  );
}

/** The latest events of a sandbox's life, and lines of its guest's console. */
export function Logs({ id, isLive }: { id: string; isLive: boolean }) {
  const address = useAddress();
  const search = address.get("find");
  const parameters = { direction: "backward", limit: MAX_LOG_LINES, search };
  const url = withQuery(path`/v2/sandboxes/${id}/logs`, parameters);
  return (
    <>
      <div class="toolbar">
        <input
          type="search"
          aria-label="Find in the log"
          placeholder="Find in the log"
          defaultValue={search}
          onChange={(event) => address.go({ find: event.currentTarget.value }, true)}
        />
      </div>
      <Loaded from={useApi<Api["Logs"]>(url, isLive ? 3 : 0)}>
        {({ logs }) => {
          if (!logs.length) return <Empty title="No line matches">Clear the search above.</Empty>;
          return (
            <>
              {logs.length === MAX_LOG_LINES && (
                <p class="muted">These are the last {MAX_LOG_LINES} lines. Search for others.</p>
              )}
              <LogLines lines={logs.toReversed()} />
            </>
          );
        }}
      </Loaded>
    </>
  );
}

async function listeningPorts(sandbox: Api["SandboxInfo"]): Promise<number[]> {
  const read = async (file: string) =>
    (await readFile(sandbox, file, MAX_SOCKET_TABLE_BYTES)).text();
  // A guest's kernel may have no IPv6.
  const tables = await Promise.all([read("/proc/net/tcp"), read("/proc/net/tcp6").catch(() => "")]);
  const rows = [...tables.join("\n").matchAll(LISTENING)];
  const ports = new Set(rows.map((row) => Number.parseInt(row[1] ?? "", 16)));
  ports.delete(ENVD_PORT);
  return [...ports].sort((first, second) => first - second);
}

/** The TCP ports on which a guest listens, with links to their own hosts. */
export function Ports({ sandbox }: Props) {
  const { sandboxID: id, domain, network } = sandbox;
  const urlOf = (port: number) => `${location.protocol}//${port}-${id}.${domain}/`;
  return (
    <Loaded from={usePolled(`ports of ${id}`, () => listeningPorts(sandbox), 5)}>
      {(ports) =>
        ports.length ? (
          <>
            {!network.allowPublicTraffic && (
              <Notice tone="info">
                This sandbox's ports ask for its traffic token, which a browser does not send. Use
                the command beside each port.
              </Notice>
            )}
            <Table columns={["Port", "Address", "From your machine"]}>
              {ports.map((port) => (
                <tr key={port}>
                  <td>{port}</td>
                  <td>
                    <a href={urlOf(port)} target="_blank" rel="noopener noreferrer">
                      {urlOf(port)}
                    </a>
                  </td>
                  <td class="mono">
                    aenv port-forward {id} {port}
                  </td>
                </tr>
              ))}
            </Table>
          </>
        ) : (
          <Empty title="Nothing listens on a TCP port">
            Start a server in the sandbox, such as <code>python3 -m http.server</code>.
          </Empty>
        )
      }
    </Loaded>
  );
}
