/** The small pieces that all views are made of. */

import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";
import { Link } from "wouter-preact";
import { type Api, path, type Resource } from "../api";
import { moment, visible } from "../format";
import { isReachable, useStore } from "../session";

export type Tone = "good" | "warn" | "bad" | "info" | "plain";

interface WithChildren {
  children?: ComponentChildren;
}

/** A view's heading, which is also the tab's title. Its children are the view's controls. */
export function Heading(props: WithChildren & { title: string; beside?: ComponentChildren }) {
  useEffect(() => {
    document.title = `${props.title} · AgentENV`;
  }, [props.title]);
  return (
    <header class="heading">
      <h1>{visible(props.title)}</h1>
      {props.beside}
      <div class="controls">{props.children}</div>
    </header>
  );
}

/** A titled box. */
export function Card(props: WithChildren & { title: string }) {
  return (
    <section class="card">
      <h2>{props.title}</h2>
      {props.children}
    </section>
  );
}

/** A short word with a colour, such as a state. */
export function Badge(props: WithChildren & { tone: Tone }) {
  return <span class={`badge ${props.tone}`}>{props.children}</span>;
}

/** Whose fault an ending or a timeout was. */
export function FaultBadge({ fault }: { fault: Api["Fault"] | null | undefined }) {
  const tone = fault === "platform" ? "bad" : fault ? "plain" : "warn";
  return <Badge tone={tone}>{fault ?? "unknown"}</Badge>;
}

/** The state of a sandbox that has not ended. */
export function StateBadge({ sandbox }: { sandbox: Api["ListedSandbox"] }) {
  if (sandbox.state === "paused") return <Badge tone="info">paused</Badge>;
  return <Badge tone="good">{sandbox.hibernatedAt ? "hibernating" : "running"}</Badge>;
}

/** A message that stands out. A bad one is announced to screen readers at once. */
export function Notice(props: WithChildren & { tone: Tone }) {
  return (
    <div class={`notice ${props.tone}`} role={props.tone === "bad" ? "alert" : "status"}>
      {props.children}
    </div>
  );
}

/** What stands in for an empty list. Its children say what to do next. */
export function Empty(props: WithChildren & { title: string }) {
  return (
    <div class="empty">
      <strong>{props.title}</strong>
      <p>{props.children}</p>
    </div>
  );
}

/** Show a resource once it has loaded, and why it could not be loaded or refreshed. */
export function Loaded<T>(props: { from: Resource<T>; children: (data: T) => ComponentChildren }) {
  const { data, error } = props.from;
  // The banner tells of a lost connection once for all.
  const shownError = useStore(isReachable) ? error : null;
  return (
    <>
      {shownError && <Notice tone="bad">{visible(shownError.message)}</Notice>}
      {data !== undefined ? props.children(data) : !shownError && <p class="loading">Loading…</p>}
    </>
  );
}

/** A table that scrolls sideways when it is too wide. Its children are the rows. */
export function Table(props: WithChildren & { columns: ComponentChildren[] }) {
  return (
    <div class="table">
      <table>
        <thead>
          <tr>
            {props.columns.map((column) => (
              <th scope="col">{column}</th>
            ))}
          </tr>
        </thead>
        <tbody>{props.children}</tbody>
      </table>
    </div>
  );
}

/** A list of names and values. Those without a value are left out. */
export function Facts({ facts }: { facts: Record<string, ComponentChildren> }) {
  const given = Object.entries(facts).filter(([, value]) => value || value === 0);
  return (
    <dl class="facts">
      {given.map(([name, value]) => (
        <div>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

/** How much of a limit is used. Its children say the same in words. */
export function Meter(props: WithChildren & { label: string; used: number; limit: number }) {
  const { used, limit } = props;
  return (
    <div class="meter">
      <span>{props.children}</span>
      <meter aria-label={props.label} value={used} max={limit} high={0.85 * limit} optimum={0} />
    </div>
  );
}

/** A row of links, of which one is the present view. Each is [name, address, is current]. */
export function Tabs(props: { label: string; tabs: [string, string, boolean][]; small?: boolean }) {
  return (
    <nav class={props.small ? "segments" : "tabs"} aria-label={props.label}>
      {props.tabs.map(([name, href, isCurrent]) => (
        <Link href={href} aria-current={isCurrent ? "page" : undefined}>
          {name}
        </Link>
      ))}
    </nav>
  );
}

/** A time, with its exact value as the tooltip. */
export function Time({ at }: { at: string }) {
  return (
    <time dateTime={at} title={at}>
      {moment(at)}
    </time>
  );
}

/** A link to a sandbox's page. */
export function SandboxLink({ id }: { id: string }) {
  return (
    <Link class="mono" href={path`/sandboxes/${id}`}>
      {id}
    </Link>
  );
}
