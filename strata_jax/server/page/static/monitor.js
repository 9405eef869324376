// The panel of figures: each device's pool, the last reply and the server.

import { byId, element } from "./dom.js";
import { UNKNOWN, formatCount, formatDuration, formatShare, formatSize } from "./format.js";

const POOL_PARTS = [
  { field: "expert_bytes", label: "Experts", className: "experts" },
  { field: "kv_bytes", label: "K/V in use", className: "kv" },
  { field: "idle_kv_bytes", label: "K/V kept for reuse", className: "idle-kv" },
  { field: "free_bytes", label: "Free", className: "free" },
];

function row(label, value, className = "") {
  return element("div", { className }, element("dt", {}, label), element("dd", {}, value));
}

function showRows(id, values) {
  byId(id).replaceChildren(...Object.entries(values).map(([label, value]) => row(label, value)));
}

function poolPicture(pool) {
  const total = POOL_PARTS.reduce((sum, { field }) => sum + pool[field], 0);
  if (!total) return element("dl", {}, row(pool.device, "No pool"));
  const bar = element("div", { className: "bar", ariaHidden: true });
  const legend = element("dl", { className: "legend" });
  for (const { field, label, className } of POOL_PARTS) {
    const segment = element("span", { className, hidden: !pool[field] });
    segment.style.flexGrow = pool[field] / total;
    bar.append(segment);
    legend.append(row(label, formatSize(pool[field]), className));
  }
  const caption = element("figcaption", {}, element("strong", {}, pool.device), formatSize(total));
  return element("figure", { className: "pool" }, caption, bar, legend);
}

function planRows(uses) {
  const total = (some) => formatSize(some.reduce((sum, use) => sum + use.bytes, 0));
  return [...Map.groupBy(uses, (use) => use.place)].flatMap(([place, here]) => {
    const kinds = Map.groupBy(here, (use) => `${use.role} ${use.what}`);
    return [row(place, total(here), "total"), ...[...kinds].map(([label, some]) => row(label, total(some)))];
  });
}

export function showStats(stats) {
  const routed = stats.expert_hits + stats.expert_misses;
  byId("monitor").classList.remove("stale");
  byId("model").textContent = stats.model;
  byId("pools").replaceChildren(...stats.pools.map(poolPicture));
  byId("plan").replaceChildren(...planRows(stats.memory_plan));
  showRows("server", {
    "Busy slots": `${stats.running} of ${stats.slots}`,
    Waiting: stats.waiting,
    "Expert cache hits": routed ? `${((100 * stats.expert_hits) / routed).toFixed(1)}%` : UNKNOWN,
    ...(stats.expert_disk_reads ? { "Experts read from disk": formatCount(stats.expert_disk_reads) } : {}),
    "Kept in RAM for reuse": formatSize(stats.prefix_cache_bytes),
  });
}

export function showStatsAreStale(state) {
  byId("monitor").classList.add("stale");
  showRows("server", { State: state });
}

export function showLastReply(figures, maxContext) {
  showRows("last-reply", {
    Speed: figures.tokensPerSecond ? `${figures.tokensPerSecond.toFixed(1)} tok/s` : UNKNOWN,
    "First token": figures.firstTokenMs ? formatDuration(figures.firstTokenMs) : UNKNOWN,
    "Prompt reused": formatShare(figures.reusedTokens, figures.promptTokens),
    "Drafts accepted": formatShare(figures.draftsAccepted, figures.draftsOffered),
    Context: figures.totalTokens ? formatShare(figures.totalTokens, maxContext) : UNKNOWN,
  });
}
