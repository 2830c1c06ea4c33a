/** How numbers, times and untrusted text are written. */

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
// biome-ignore lint/suspicious/noControlCharactersInRegex: it finds a terminal's colour codes
const COLOURS = /\x1b\[[0-9;]*[mK]/g;
const INVISIBLE = /(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu;

/** Spell out the controls and marks of direction in a text, which could hide or reorder it. */
export function visible(text: string): string {
  return text.replace(INVISIBLE, (found) => `\\u{${found.codePointAt(0)?.toString(16)}}`);
}

/** Make a program's output readable: without colour codes, and with plain line ends. */
export function output(text: string): string {
  return visible(text.replace(COLOURS, "").replace(/\r\n?/g, "\n"));
}

/** Write a size, as in "1.5 MiB". */
export function bytes(size: number): string {
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(Math.max(1, size)) / 10));
  const scaled = size / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${BYTE_UNITS[power]}`;
}

/** Write a length of time, as in "120 ms" or "3 min". */
export function duration(seconds: number): string {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 90) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

/** Return the seconds from one of the API's times to another. */
export function secondsBetween(from: string, to: string): number {
  return (Date.parse(to) - Date.parse(from)) / 1000;
}

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** Write a time in the browser's zone, with its day unless that is today. */
export function moment(time: string): string {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? CLOCK.format(date) : `${DAY.format(date)} ${CLOCK.format(date)}`;
}

/** Write a count with its noun, as in "1 sandbox" or "1,200 sandboxes". */
export function counted(count: number, one: string, many = `${one}s`): string {
  return `${count.toLocaleString()} ${count === 1 ? one : many}`;
}

/** Turn a name of the API's, such as "guest_panic", into words. */
export function words(name: string): string {
  return name.replaceAll("_", " ").replace("vmm", "VMM");
}

/** Add up one number of each item. */
export function sum<T>(items: readonly T[], number: (item: T) => number): number {
  return items.reduce((total, item) => total + number(item), 0);
}
