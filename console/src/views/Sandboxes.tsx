/** The view that finds a sandbox among the live or the ended ones. */

import { useState } from "preact/hooks";
import { Link } from "wouter-preact";
import { useAddress } from "../address";
import { type Api, metadataFilter, useApi, withQuery } from "../api";
import { SandboxActions } from "../components/actions";
import { LabelFilter, Labels } from "../components/labels";
import {
  Empty,
  FaultBadge,
  Heading,
  Loaded,
  SandboxLink,
  StateBadge,
  Table,
  Tabs,
  Time,
} from "../components/parts";
import { bytes, visible, words } from "../format";

const POLL_SECONDS = 2;
const STATES = { Live: "", Running: "running", Paused: "paused", Ended: "ended" };
const FAULTS = ["platform", "workload", "unknown"];
// As a record, so that the compiler notices a reason that the API has gained.
const REASONS: Record<Api["Reason"], true> = {
  killed: true,
  expired: true,
  guest_shutdown: true,
  guest_panic: true,
  out_of_memory: true,
  vmm_crash: true,
  storage_failure: true,
  node_lost: true,
  start_failure: true,
  unknown: true,
};

function Choice(props: { name: string; options: string[] }) {
  const address = useAddress();
  return (
    <select
      aria-label={`Filter by ${props.name}`}
      value={address.get(props.name)}
      onChange={(event) => address.go({ [props.name]: event.currentTarget.value, page: null })}
    >
      <option value="">Any {props.name}</option>
      {props.options.map((value) => (
        <option value={value}>{words(value)}</option>
      ))}
    </select>
  );
}

/** The links to the first and the next page of a list that the server pages. */
export function Pager({ nextToken }: { nextToken: string | null | undefined }) {
  const address = useAddress();
  return (
    <nav class="pager" aria-label="Pages">
      {address.get("page") && <Link href={address.linkTo({ page: null })}>← Newest</Link>}
      {nextToken && <Link href={address.linkTo({ page: nextToken })}>Older →</Link>}
    </nav>
  );
}

function NoneFound({ isEnded }: { isEnded: boolean }) {
  const address = useAddress();
  if (address.labels.length || ["id", "fault", "reason", "page"].some(address.get)) {
    const ended = address.linkTo({ state: "ended", page: null });
    return (
      <Empty title="No sandbox matches">
        Remove a filter
        {isEnded || (
          <>
            , or look among <Link href={ended}>the ended ones</Link>
          </>
        )}
        .
      </Empty>
    );
  }
  return (
    <Empty title={`There are no ${address.get("state") || "live"} sandboxes`}>
      Start one with <code>aenv start base</code>. It appears here by itself.
    </Empty>
  );
}

function Live() {
  const address = useAddress();
  const url = withQuery("/v2/sandboxes", {
    state: address.get("state"),
    metadata: metadataFilter(address.labels),
    idPrefix: address.get("id"),
    nextToken: address.get("page"),
  });
  const list = useApi<Api["ListedSandbox"][]>(url, POLL_SECONDS);
  const [chosen, setChosen] = useState<string[]>([]);
  const shown = list.data ?? [];
  // An action never reaches a sandbox that has left the page.
  const selected = shown.filter((each) => chosen.includes(each.sandboxID));
  const toggle = (id: string) =>
    setChosen(chosen.includes(id) ? chosen.filter((other) => other !== id) : [...chosen, id]);
  const all = (
    <input
      type="checkbox"
      aria-label="Select all on this page"
      checked={selected.length === shown.length}
      indeterminate={selected.length > 0 && selected.length < shown.length}
      onChange={() => setChosen(selected.length ? [] : shown.map((each) => each.sandboxID))}
    />
  );
  const columns = [all, "Sandbox", "State", "Metadata", "Template", "Size", "Started", "Ends"];
  return (
    <>
      <div class="toolbar">
        <LabelFilter parameter="id" placeholder="key=value, or the start of an ID" />
        <div class="controls">
          {selected.length > 0 && <span class="muted">{selected.length} selected</span>}
          <SandboxActions sandboxes={selected} />
        </div>
      </div>
      <Loaded from={list}>
        {(sandboxes) =>
          sandboxes.length ? (
            <Table columns={columns}>
              {sandboxes.map((each) => (
                <LiveRow
                  key={each.sandboxID}
                  sandbox={each}
                  isSelected={selected.includes(each)}
                  toggle={toggle}
                />
              ))}
            </Table>
          ) : (
            <NoneFound isEnded={false} />
          )
        }
      </Loaded>
      <Pager nextToken={list.nextToken} />
    </>
  );
}

function LiveRow(props: {
  sandbox: Api["ListedSandbox"];
  isSelected: boolean;
  toggle: (id: string) => void;
}) {
  const { sandbox, isSelected } = props;
  const { sandboxID: id, group, key } = sandbox;
  const end = sandbox.state === "running" ? sandbox.endAt : sandbox.expiresAt;
  return (
    <tr class={isSelected ? "selected" : ""}>
      <td>
        <input
          type="checkbox"
          aria-label={`Select ${id}`}
          checked={isSelected}
          onChange={() => props.toggle(id)}
        />
      </td>
      <td>
        <SandboxLink id={id} />
        {group && <div class="muted">{visible(`${group.member} in ${group.name}`)}</div>}
        {key && <div class="muted">key {key}</div>}
      </td>
      <td>
        <StateBadge sandbox={sandbox} />
      </td>
      <td class="wraps">
        <Labels metadata={sandbox.metadata} />
      </td>
      <td class="clipped">{visible(sandbox.alias ?? sandbox.templateID)}</td>
      <td>
        {sandbox.cpuCount} CPU, {bytes(sandbox.memoryMB * 2 ** 20)}
      </td>
      <td>
        <Time at={sandbox.startedAt} />
      </td>
      <td>{end ? <Time at={end} /> : <span class="muted">never</span>}</td>
    </tr>
  );
}

function Ended() {
  const address = useAddress();
  const url = withQuery("/endings", {
    metadata: metadataFilter(address.labels),
    idPrefix: address.get("id"),
    fault: address.get("fault"),
    reason: address.get("reason"),
    nextToken: address.get("page"),
  });
  const list = useApi<Api["EndingInfo"][]>(url, POLL_SECONDS);
  return (
    <>
      <div class="toolbar">
        <LabelFilter parameter="id" placeholder="key=value, or the start of an ID" />
        <div class="controls">
          <Choice name="fault" options={FAULTS} />
          <Choice name="reason" options={Object.keys(REASONS)} />
        </div>
      </div>
      <Loaded from={list}>
        {(endings) =>
          endings.length ? (
            <Table columns={["Sandbox", "Fault", "Why it ended", "Metadata", "Ended"]}>
              {endings.map((ending) => (
                <tr key={ending.sandboxID}>
                  <td>
                    <SandboxLink id={ending.sandboxID} />
                  </td>
                  <td>
                    <FaultBadge fault={ending.fault} />
                  </td>
                  <td class="wraps">{visible(ending.message)}</td>
                  <td class="wraps">
                    <Labels metadata={ending.metadata} />
                  </td>
                  <td>
                    <Time at={ending.endedAt} />
                  </td>
                </tr>
              ))}
            </Table>
          ) : (
            <NoneFound isEnded />
          )
        }
      </Loaded>
      <Pager nextToken={list.nextToken} />
    </>
  );
}

/** The list of sandboxes, a page at a time. */
export function Sandboxes() {
  const address = useAddress();
  const current = address.get("state");
  const linkTo = (state: string) =>
    address.linkTo({ state, page: null, fault: null, reason: null });
  const states = Object.entries(STATES);
  return (
    <>
      <Heading title="Sandboxes">
        <Tabs
          small
          label="State"
          tabs={states.map(([name, state]) => [name, linkTo(state), state === current])}
        />
      </Heading>
      {current === "ended" ? <Ended /> : <Live />}
    </>
  );
}
