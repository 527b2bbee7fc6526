// Writes numbers and times for people.

export const count = (n) => n.toLocaleString("en");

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

export function moment(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString("en-GB", { ...day, hour: "2-digit", minute: "2-digit", second: "2-digit" });
}
