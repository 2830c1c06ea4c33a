/** The views of templates, of their builds, and of what takes the disk. */

import { useEffect, useRef, useState } from "preact/hooks";
import { Link, useLocation } from "wouter-preact";
import { useAddress } from "../address";
import { type Api, change, path, read, useApi, usePolled, withQuery } from "../api";
import { ask, tell } from "../components/dialogs";
import {
  Badge,
  Card,
  Empty,
  Facts,
  Heading,
  Loaded,
  Meter,
  Notice,
  SandboxLink,
  Table,
  Tabs,
  Time,
} from "../components/parts";
import { bytes, duration, output, secondsBetween, visible } from "../format";
import { LogLines } from "./inspection";
import { Pager } from "./Sandboxes";
import { askToStart } from "./Tree";

const TONES = { waiting: "plain", building: "info", ready: "good", error: "bad" } as const;
const MAX_ITEMS = 200;
const MAX_LOG_LINES = 5000;

const isOver = (status: Api["Status"]) => status === "ready" || status === "error";

function askToDelete(id: string, name: string) {
  ask({
    title: `Delete the template ${name}?`,
    body: <p>All its tags and builds are deleted. Its sandboxes and their snapshots stay.</p>,
    confirm: "Delete",
    destroys: true,
    run: () => change("DELETE", path`/templates/${id}`).then(() => tell(`Deleted ${name}.`)),
  });
}

function TemplateRow({ template }: { template: Api["ListedTemplate"] }) {
  const [, navigate] = useLocation();
  const name = template.names[0] ?? template.templateID;
  return (
    <tr>
      <td class="wraps">
        <strong>{visible(name)}</strong>
        <div class="muted">{visible(template.image ?? "")}</div>
      </td>
      <td>
        {template.cpuCount} CPU, {bytes(template.memoryMB * 2 ** 20)}
      </td>
      <td>{template.spawnCount.toLocaleString()}</td>
      <td>
        <Time at={template.updatedAt} />
      </td>
      <td>
        <div class="controls">
          <button type="button" onClick={() => askToStart(name, navigate)}>
            Start a sandbox
          </button>
          <button
            type="button"
            class="destructive"
            disabled={template.isDefault}
            onClick={() => askToDelete(template.templateID, name)}
          >
            Delete
          </button>
        </div>
      </td>
    </tr>
  );
}

function Ready() {
  const url = withQuery("/v2/templates", { nextToken: useAddress().get("page") });
  const list = useApi<Api["ListedTemplate"][]>(url, 10);
  return (
    <>
      <Loaded from={list}>
        {(templates) => (
          <Table columns={["Template", "Size", "Sandboxes started", "Built", "Actions"]}>
            {templates.map((each) => (
              <TemplateRow key={each.templateID} template={each} />
            ))}
          </Table>
        )}
      </Loaded>
      <Pager nextToken={list.nextToken} />
    </>
  );
}

function Builds() {
  return (
    <Loaded from={useApi<Api["RecentBuild"][]>("/builds", 3)}>
      {(builds) =>
        builds.length ? (
          <Table columns={["Build", "Status", "Asked for", "Took"]}>
            {builds.map(({ templateID, buildID, name, tags, status, createdAt, updatedAt }) => (
              <tr key={buildID}>
                <td class="wraps">
                  <Link href={path`/templates/${templateID}/builds/${buildID}`}>
                    {visible(`${name ?? templateID}:${tags.join(", ")}`)}
                  </Link>
                </td>
                <td>
                  <Badge tone={TONES[status]}>{status}</Badge>
                </td>
                <td>
                  <Time at={createdAt} />
                </td>
                <td>{isOver(status) && duration(secondsBetween(createdAt, updatedAt))}</td>
              </tr>
            ))}
          </Table>
        ) : (
          <Empty title="This key has built nothing yet">
            Build a template from a Dockerfile with <code>aenv build</code>.
          </Empty>
        )
      }
    </Loaded>
  );
}

function NodeDisk({ report: { host, disk, items } }: { report: Api["NodeStorage"] }) {
  const used = disk ? disk.totalBytes - disk.freeBytes : 0;
  const garbage = disk?.repositoryGarbageBytes;
  return (
    <Card title={visible(host)}>
      {disk && (
        <Facts
          facts={{
            Disk: (
              <Meter label="Disk" used={used} limit={disk.totalBytes}>
                {bytes(used)} of {bytes(disk.totalBytes)}
              </Meter>
            ),
            "Reserve, which guests cannot use": bytes(disk.reserveBytes),
            "Build cache": bytes(disk.buildCacheBytes),
            "Garbage, which aenv gc frees": typeof garbage === "number" && bytes(garbage),
          }}
        />
      )}
      {items.length ? (
        <Table columns={["Name", "Kind", "Key", "Deleting it frees", "With what it shares"]}>
          {items.slice(0, MAX_ITEMS).map((item) => (
            <tr>
              <td class="wraps mono">
                {item.kind === "sandbox" ? <SandboxLink id={item.name} /> : visible(item.name)}
              </td>
              <td>{item.kind}</td>
              <td>{item.key ?? <span class="muted">operator</span>}</td>
              <td>{bytes(item.exclusiveBytes)}</td>
              <td>{bytes(item.bytes)}</td>
            </tr>
          ))}
        </Table>
      ) : (
        <Empty title="This key stores nothing here">Build a template, or take a snapshot.</Empty>
      )}
      {items.length > MAX_ITEMS && (
        <p class="muted">
          These are the {MAX_ITEMS} largest of {items.length}. <code>aenv df</code> lists all.
        </p>
      )}
    </Card>
  );
}

function Disk() {
  // It is not polled, since the server walks its catalog and its repository for it.
  return (
    <Loaded from={useApi<Api["NodeStorage"][]>("/storage")}>
      {(reports) => reports.map((report) => <NodeDisk report={report} />)}
    </Loaded>
  );
}

/** The templates that are ready, the latest builds, or the use of the disk. */
export function Templates({ tab }: { tab: string }) {
  const View = tab === "builds" ? Builds : tab === "disk" ? Disk : Ready;
  return (
    <>
      <Heading title="Templates" />
      <Tabs
        label="Parts"
        tabs={[
          ["Ready", "/templates", View === Ready],
          ["Builds", "/templates/builds", View === Builds],
          ["Disk", "/templates/disk", View === Disk],
        ]}
      />
      <View />
    </>
  );
}

/** One build, with its log as that grows. */
export function Build({ template, build }: { template: string; build: string }) {
  const url = path`/templates/${template}/builds/${build}/status`;
  const known = useRef<Api["BuildLogEntry"][]>([]);
  const [isWatching, setWatching] = useState(true);

  async function readNews() {
    for (let lines = known.current; ; ) {
      const { body } = await read<Api["BuildStatus"]>(withQuery(url, { logsOffset: lines.length }));
      lines = known.current = [...lines, ...body.logEntries];
      if (!body.logEntries.length || !isOver(body.status)) return { ...body, logEntries: lines };
    }
  }

  const status = usePolled(url, readNews, isWatching ? 1 : 0);
  const { status: state, logEntries } = status.data ?? {};
  useEffect(() => setWatching(!state || !isOver(state)), [state]);
  // The page follows the log, unless the user has scrolled up to read.
  const page = document.documentElement;
  const wasAtEnd = page.scrollTop + page.clientHeight >= page.scrollHeight - 40;
  useEffect(() => {
    if (logEntries && wasAtEnd && state === "building") page.scrollTop = page.scrollHeight;
  }, [logEntries, wasAtEnd, state]);
  const builds = useApi<Api["RecentBuild"][]>("/builds").data;
  const name = builds?.find((each) => each.buildID === build)?.name ?? template;
  return (
    <>
      <Heading
        title={`Build of ${name}`}
        beside={state && <Badge tone={TONES[state]}>{state}</Badge>}
      >
        <Link class="button" href="/templates/builds">
          All builds
        </Link>
      </Heading>
      <Loaded from={status}>
        {({ reason, logEntries: lines }) => (
          <>
            {reason && <Notice tone="bad">{output(reason.message ?? "")}</Notice>}
            {lines.length > MAX_LOG_LINES && (
              <p class="muted">These are the last {MAX_LOG_LINES} lines.</p>
            )}
            {lines.length ? (
              <LogLines lines={lines.slice(-MAX_LOG_LINES)} />
            ) : (
              <Empty title="The log is empty">Lines appear here once the build runs.</Empty>
            )}
          </>
        )}
      </Loaded>
    </>
  );
}
