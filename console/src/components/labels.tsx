/** Metadata as labels, and the filter by them. */

import { Link } from "wouter-preact";
import { useAddress } from "../address";
import { withQuery } from "../api";
import { visible } from "../format";

type Metadata = Record<string, string>;

/** List metadata as "key=value", without what the server keeps there for a group's snapshot. */
export function labelsOf(metadata: Metadata): string[] {
  const own = Object.entries(metadata).filter(([key]) => !/^aenv\.members?$/.test(key));
  return own.map(([key, value]) => `${key}=${value}`);
}

/** Metadata, each item of which links to a filter: of this view, or else of the list at `list`. */
export function Labels({ metadata, list }: { metadata: Metadata; list?: string }) {
  const address = useAddress();
  const linkTo = (label: string) =>
    list
      ? withQuery(list, { label })
      : address.linkTo({ label: [...new Set([...address.labels, label])], page: null });
  return (
    <span class="labels">
      {labelsOf(metadata).map((label) => (
        <Link class="label" href={linkTo(label)} title={visible(label)}>
          {visible(label)}
        </Link>
      ))}
    </span>
  );
}

/** A search box. "key=value" adds a label to the filter, and other text sets `parameter`. */
export function LabelFilter(props: { parameter: string; placeholder: string }) {
  const address = useAddress();
  const text = address.get(props.parameter);

  function add(event: SubmitEvent) {
    event.preventDefault();
    const form = event.currentTarget as HTMLFormElement;
    const typed = String(new FormData(form).get("filter")).trim();
    const label = [...new Set([...address.labels, typed.replace(/\s*=\s*/, "=")])];
    address.go({ page: null, ...(typed.includes("=") ? { label } : { [props.parameter]: typed }) });
    form.reset();
  }

  const chip = (name: string, href: string) => (
    <Link class="label chosen" href={href} aria-label={`Remove the filter ${visible(name)}`}>
      {visible(name)} ×
    </Link>
  );
  return (
    <form class="filter" onSubmit={add}>
      <input type="search" name="filter" aria-label="Filter" placeholder={props.placeholder} />
      {text && chip(text, address.linkTo({ [props.parameter]: null, page: null }))}
      {address.labels.map((label) => {
        const others = address.labels.filter((other) => other !== label);
        return chip(label, address.linkTo({ label: others, page: null }));
      })}
    </form>
  );
}
