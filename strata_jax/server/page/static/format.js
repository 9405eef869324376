export const UNKNOWN = "–";

export const formatCount = (count) => count.toLocaleString("en");

export function formatSize(bytes) {
  const [unit, name] = bytes >= 2 ** 30 ? [2 ** 30, "GiB"] : bytes >= 2 ** 20 ? [2 ** 20, "MiB"] : [2 ** 10, "KiB"];
  return `${(bytes / unit).toFixed(1)} ${name}`;
}

export function formatShare(part, whole) {
  return whole ? `${formatCount(part)} of ${formatCount(whole)} (${Math.round((100 * part) / whole)}%)` : UNKNOWN;
}

export const formatDuration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
