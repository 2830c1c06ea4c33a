/** The part of a view's state that is kept in its address, so that it can be shared. */

import { useLocation, useSearch } from "wouter-preact";

type Changes = Record<string, string | string[] | null | undefined>;

/** Return the address's query, and the means to go or to link to a changed one. */
export function useAddress() {
  const [location, navigate] = useLocation();
  // The router's own copy is already decoded once, so it only tells when to look again.
  useSearch();
  const query = new URLSearchParams(window.location.search);

  function linkTo(changes: Changes): string {
    const changed = new URLSearchParams(window.location.search);
    for (const [name, values] of Object.entries(changes)) {
      changed.delete(name);
      for (const value of [values].flat()) if (value) changed.append(name, value);
    }
    return changed.size ? `${location}?${changed}` : location;
  }

  return {
    get: (name: string) => query.get(name) ?? "",
    labels: query.getAll("label"),
    linkTo,
    go: (changes: Changes, replace = false) => navigate(linkTo(changes), { replace }),
  };
}
