// Writes numbers and times for people.

const NUMBER = new Intl.NumberFormat("en");
const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit" };
const TODAY = new Intl.DateTimeFormat("en-GB", CLOCK);
const ANOTHER_DAY = new Intl.DateTimeFormat("en-GB", { month: "short", day: "numeric", ...CLOCK });

export const count = (n) => NUMBER.format(n);

/** Formats a sum of counts that were each capped at `most`, with a "+" if any reached the cap. */
export const countUpTo = (counts, most) => count(sum(counts)) + (counts.includes(most) ? "+" : "");

export const sum = (numbers) => numbers.reduce((total, n) => total + (n ?? 0), 0);

export const percent = (n) => `${Number(n.toFixed(1))}%`;

export function bytes(n) {
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1)) / 10), 4);
  const scaled = n / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return `${Math.floor(seconds / size)}${unit}`;
}

/** Like `duration`, but more precise below ten seconds. */
export function took(seconds) {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 0)}ms`;
  return seconds < 10 ? `${seconds.toFixed(1)}s` : duration(seconds);
}

export function moment(time) {
  const date = new Date(time);
  return (date.toDateString() === new Date().toDateString() ? TODAY : ANOTHER_DAY).format(date);
}

export const maybe = (value, write) => (value == null ? null : write(value));
