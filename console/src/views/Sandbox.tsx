/** The page of one sandbox: what it is or why it ended, and a tab for each way to look into it. */

import type { ComponentChildren } from "preact";
import { Link } from "wouter-preact";
import { type Api, ApiError, path, read, usePolled, withQuery } from "../api";
import { SandboxActions } from "../components/actions";
import { Labels, labelsOf } from "../components/labels";
import {
  Badge,
  Empty,
  Facts,
  FaultBadge,
  Heading,
  Loaded,
  Notice,
  StateBadge,
  Tabs,
  Time,
} from "../components/parts";
import { bytes, visible, words } from "../format";
import { Files } from "./Files";
import { Logs, Metrics, Ports, Processes } from "./inspection";
import { Terminal } from "./Terminal";
import { Transcript } from "./Transcript";

type Info = Api["SandboxInfo"];
type Status = { info: Info; ending?: undefined } | { info?: undefined; ending: Api["EndingInfo"] };

// These ask the guest, and so need one that runs.
const GUEST_TABS: Record<string, (props: { sandbox: Info }) => ComponentChildren> = {
  metrics: Metrics,
  processes: Processes,
  files: Files,
  ports: Ports,
  terminal: Terminal,
};
const TABS = ["Transcript", "Metrics", "Processes", "Logs", "Files", "Ports", "Terminal"];

async function readStatus(id: string): Promise<Status> {
  try {
    return { info: (await read<Info>(path`/sandboxes/${id}`)).body };
  } catch (error) {
    if (!(error instanceof ApiError && error.status === 404)) throw error;
    return { ending: (await read<Api["EndingInfo"]>(path`/sandboxes/${id}/ending`)).body };
  }
}

function Description({ status: { info, ending } }: { status: Status }) {
  const { metadata } = info ?? ending;
  const labels = labelsOf(metadata).length > 0 && <Labels metadata={metadata} list="/sandboxes" />;
  if (ending) {
    return (
      <>
        <Notice tone={ending.fault === "platform" ? "bad" : ending.fault ? "plain" : "warn"}>
          It ended because {visible(ending.message)}.
        </Notice>
        <Facts
          facts={{
            Reason: words(ending.reason),
            Fault: <FaultBadge fault={ending.fault} />,
            Ended: <Time at={ending.endedAt} />,
            Metadata: labels,
          }}
        />
      </>
    );
  }
  const [memory, disk] = [info.memoryMB, info.diskSizeMB].map((size) => bytes(size * 2 ** 20));
  const atTimeout = info.lifecycle.onTimeout === "pause" ? "Pauses at" : "Is killed at";
  return (
    <Facts
      facts={{
        Template: visible(info.alias ?? info.templateID),
        Size: `${info.cpuCount} CPU, ${memory}, ${disk} disk`,
        Started: <Time at={info.startedAt} />,
        [atTimeout]: info.state === "running" && <Time at={info.endAt} />,
        "Is deleted at": info.expiresAt && <Time at={info.expiresAt} />,
        Group: info.group && visible(`${info.group.member} in ${info.group.name}`),
        Key: info.key,
        Metadata: labels,
      }}
    />
  );
}

function Tab({ id, tab, info }: { id: string; tab: string; info: Info | undefined }) {
  if (tab === "logs") return <Logs id={id} isLive={Boolean(info)} />;
  const GuestTab = Object.hasOwn(GUEST_TABS, tab) ? GUEST_TABS[tab] : undefined;
  if (!GuestTab) return <Transcript id={id} isLive={Boolean(info)} />;
  if (info?.state === "running") return <GuestTab sandbox={info} />;
  return info ? (
    <Empty title="This sandbox is paused">Resume it, or fork it to leave it as it is.</Empty>
  ) : (
    <Empty title="This sandbox has ended">
      Its transcript and logs are kept. To step into it, start a sandbox from one of its snapshots
      in <Link href={withQuery("/tree", { selected: id })}>the tree</Link>.
    </Empty>
  );
}

/** One sandbox, live or ended. */
export function Sandbox({ id, tab }: { id: string; tab: string }) {
  const status = usePolled(`status of ${id}`, () => readStatus(id), 3);
  const { info, ending } = status.data ?? {};
  const badge = info ? <StateBadge sandbox={info} /> : ending && <Badge tone="plain">ended</Badge>;
  const linkTo = (name: string) => path`/sandboxes/${id}/${name.toLowerCase()}`;
  return (
    <>
      <Heading title={id} beside={badge}>
        <Link class="button" href={withQuery("/tree", { selected: id })}>
          Show in the tree
        </Link>
        {info && <SandboxActions sandboxes={[info]} />}
      </Heading>
      <Loaded from={status}>
        {(data) => (
          <>
            <Description status={data} />
            <Tabs
              label="Parts of the sandbox"
              tabs={TABS.map((name) => [name, linkTo(name), name.toLowerCase() === tab])}
            />
            <Tab id={id} tab={tab} info={data.info} />
          </>
        )}
      </Loaded>
    </>
  );
}
