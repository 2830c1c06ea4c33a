/** A sandbox's transcript: each step, with the output of its commands. */

import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { Link } from "wouter-preact";
import { useAddress } from "../address";
import { type Api, path, useApi, withQuery } from "../api";
import { Badge, Empty, FaultBadge, Loaded, SandboxLink, Time } from "../components/parts";
import { bytes, counted, duration, output, secondsBetween, visible } from "../format";

type Step = Api["StepInfo"];

const STEPS_PER_PAGE = 100;

/** Return a command as its client wrote it, without the shell that the SDKs wrap it in. */
function commandOf(step: Step): string {
  const words = step.command ?? [];
  const isWrapped = /(^|\/)(ba)?sh$/.test(words[0] ?? "") && words.at(-2) === "-c";
  const quoted = (word: string) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
  return isWrapped ? (words.at(-1) ?? "") : words.map(quoted).join(" ");
}

function hasFailed(step: Step): boolean {
  if (step.kind === "command") return Boolean(step.status && step.exitCode !== 0);
  if (step.kind === "ended") return step.reason !== "killed";
  return step.kind === "connection" || (step.kind === "graded" && step.exitCode !== 0);
}

function mentions(step: Step, text: string): boolean {
  const parts = [commandOf(step), step.stdout, step.stderr, step.path, step.destination];
  return [...parts, step.message].some((part) => part?.toLowerCase().includes(text));
}

function ExitBadge({ step }: { step: Step }) {
  if (step.status === "timed_out") return <Badge tone="bad">timed out</Badge>;
  if (step.status === "signalled") return <Badge tone="bad">killed by a signal</Badge>;
  if (typeof step.exitCode !== "number") return <Badge tone="plain">no exit seen</Badge>;
  return <Badge tone={step.exitCode ? "bad" : "good"}>exit {step.exitCode}</Badge>;
}

function Command({ step }: { step: Step }) {
  const stalled = step.stalledSeconds ?? 0;
  return (
    <div class="command">
      <div class="command-head">
        <code>{output(commandOf(step))}</code>
        <span class="muted">
          {step.endedAt && duration(secondsBetween(step.time, step.endedAt))}
          {stalled >= 1 && `, stalled by the host for ${duration(stalled)}`}
        </span>
        <ExitBadge step={step} />
        {step.status === "timed_out" && <FaultBadge fault={step.fault} />}
      </div>
      {step.stdout && <pre>{output(step.stdout)}</pre>}
      {step.stderr && <pre class="stderr">{output(step.stderr)}</pre>}
    </div>
  );
}

function describe(step: Step): ComponentChildren {
  const code = (text = "") => <code>{visible(text)}</code>;
  const snapshot = (
    <Link class="mono" href={withQuery("/tree", { selected: step.snapshotID })}>
      {visible(step.snapshotID ?? "")}
    </Link>
  );
  const sandbox = (id = "") => <SandboxLink id={id} />;
  switch (step.kind) {
    case "command":
      return <Command step={step} />;
    case "created":
      return (
        <>
          Created {sandbox(step.sandboxID)} from {snapshot}
        </>
      );
    case "forked":
      return (
        <>
          Forked {sandbox(step.sandboxID)} from {sandbox(step.parentID)}
        </>
      );
    case "restored":
      return <>Restored from the checkpoint {code(step.checkpoint)}</>;
    case "rewound":
      return <>Rewound to {snapshot}</>;
    case "snapshot":
      return <>Took the snapshot {snapshot}</>;
    case "write":
      return (
        <>
          Wrote {code(step.path)} ({bytes(step.size ?? 0)})
        </>
      );
    case "remove":
      return <>Removed {code(step.path)}</>;
    case "move":
      return (
        <>
          Moved {code(step.path)} to {code(step.destination)}
        </>
      );
    case "connection":
      return (
        <>
          <Badge tone="warn">{step.outcome}</Badge> {counted(step.count ?? 1, "connection")} to{" "}
          {code(step.destination)}
        </>
      );
    case "graded":
      return (
        <>
          Graded {step.graderID && <>in {sandbox(step.graderID)}</>} <ExitBadge step={step} />{" "}
          {visible(step.message ?? "")}
        </>
      );
    case "ended":
      return (
        <>
          Ended because {visible(step.message ?? "")} <FaultBadge fault={step.fault} />
        </>
      );
    case "gap":
      return "Earlier steps are no longer kept";
    default:
      return step.kind === "paused" ? "Paused" : "Resumed";
  }
}

function Steps({ steps }: { steps: Step[] }) {
  const address = useAddress();
  const [text, onlyFailures] = [address.get("find").toLowerCase(), address.get("failures")];
  const matching = useMemo(
    () =>
      [...steps.entries()].filter(
        ([, step]) => (!onlyFailures || hasFailed(step)) && (!text || mentions(step, text)),
      ),
    [steps, text, onlyFailures],
  );
  if (!matching.length) return <Empty title="No step matches">Clear the filters above.</Empty>;
  // The last page comes first, since the end tells most about what went wrong.
  const pages = Math.ceil(matching.length / STEPS_PER_PAGE);
  const page = Math.max(1, Math.min(pages, Number.parseInt(address.get("page"), 10) || pages));
  const linkTo = (number: number) => address.linkTo({ page: number < pages ? `${number}` : null });
  const pager = pages > 1 && (
    <nav class="pager" aria-label="Pages">
      <span class="muted">
        Page {page} of {pages}, {counted(matching.length, "step")}
      </span>
      {page > 1 && <Link href={linkTo(1)}>First</Link>}
      {page > 1 && <Link href={linkTo(page - 1)}>← Earlier</Link>}
      {page < pages && <Link href={linkTo(page + 1)}>Later →</Link>}
      {page < pages && <Link href={linkTo(pages)}>Last</Link>}
    </nav>
  );
  return (
    <>
      {pager}
      <ol class="steps">
        {matching.slice((page - 1) * STEPS_PER_PAGE, page * STEPS_PER_PAGE).map(([at, step]) => (
          <li key={at}>
            <span class="muted number">{at + 1}</span>
            <Time at={step.time} />
            <div>{describe(step)}</div>
          </li>
        ))}
      </ol>
      {pager}
    </>
  );
}

/** The transcript, with its filters. That of a live sandbox is kept up to date. */
export function Transcript({ id, isLive }: { id: string; isLive: boolean }) {
  const address = useAddress();
  const branch = Boolean(address.get("branch"));
  const url = withQuery(path`/sandboxes/${id}/transcript`, { branch });
  const option = (name: string, label: string) => (
    <label class="check">
      <input
        type="checkbox"
        checked={Boolean(address.get(name))}
        onChange={(event) =>
          address.go({ [name]: event.currentTarget.checked ? "1" : null, page: null })
        }
      />
      {label}
    </label>
  );
  return (
    <>
      <div class="toolbar">
        <input
          type="search"
          aria-label="Find in the transcript"
          placeholder="Find in commands and output"
          value={address.get("find")}
          onInput={(event) => address.go({ find: event.currentTarget.value, page: null }, true)}
        />
        <div class="controls">
          {option("failures", "Only failures")}
          {option("branch", "Hide what was rewound")}
        </div>
      </div>
      <Loaded from={useApi<Step[]>(url, isLive ? 2 : 0)}>
        {(steps) => <Steps steps={steps} />}
      </Loaded>
    </>
  );
}
