"use strict";

const STATS_INTERVAL_MS = 3000;
const byId = (id) => document.getElementById(id);

let messages = [];
let apiKey = "";
let running = null; // the AbortController of the reply that is being written

// Text enters the page only as text nodes, so nothing that a model writes becomes markup.
function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function show(id, text) {
  byId(id).textContent = text;
}

function size(bytes) {
  const [unit, name] = bytes >= 2 ** 30 ? [2 ** 30, "GiB"] : bytes >= 2 ** 20 ? [2 ** 20, "MiB"] : [2 ** 10, "KiB"];
  return `${(bytes / unit).toFixed(1)} ${name}`;
}

function share(part, whole) {
  return whole ? `${part} of ${whole} (${Math.round((100 * part) / whole)}%)` : "–";
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(apiKey && { "x-api-key": apiKey }) };
  const response = await fetch(path, { ...options, headers });
  byId("key-form").hidden = response.status !== 401;
  if (response.status === 401) throw new Error(apiKey ? "That is not the server's API key." : "Enter the API key.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unread + read.value).split("\n");
    unread = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}

function planRows(uses) {
  return [...Map.groupBy(uses, (use) => use.place)].flatMap(([place, here]) => {
    const total = (some) => size(some.reduce((sum, use) => sum + use.bytes, 0));
    const kinds = Map.groupBy(here, (use) => `${use.role} ${use.what}`);
    const rows = [...kinds].flatMap(([label, some]) => [element("dt", label), element("dd", total(some))]);
    return [element("dt", place, "total"), element("dd", total(here), "total"), ...rows];
  });
}

async function refreshStats() {
  const stats = await (await request("stats")).json();
  const routed = stats.expert_hits + stats.expert_misses;
  show("model", stats.model);
  show("slots", `${stats.running} of ${stats.slots}, ${stats.waiting} waiting`);
  show("expert-hits", routed ? `${((100 * stats.expert_hits) / routed).toFixed(1)}%` : "–");
  show("checkpoints", size(stats.prefix_cache_bytes));
  byId("plan").replaceChildren(...planRows(stats.memory_plan));
}

function showFigures({ choices: [choice], usage }) {
  if (usage) show("reused", share(usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens));
  if (!choice?.timings) return;
  show("speed", `${choice.timings.predicted_per_second.toFixed(1)} tok/s`);
  show("first-token", `${Math.round(choice.timings.prompt_ms)} ms`);
  show("acceptance", share(choice.timings.draft_n_accepted, choice.timings.draft_n));
}

class ReplyView {
  constructor() {
    this.message = { role: "assistant", content: "", reasoning_content: "" };
    this.places = { reasoning_content: element("details"), content: element("div", "", "content") };
    this.places.reasoning_content.append(element("summary", "Reasoning"));
    this.places.reasoning_content.hidden = true;
    this.node = element("div", "", "assistant");
    this.node.append(...Object.values(this.places));
  }

  add(choice) {
    const chat = byId("chat");
    const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
    for (const [field, place] of Object.entries(this.places)) {
      const text = choice.delta[field];
      if (!text) continue;
      this.message[field] += text;
      place.hidden = false;
      place.append(choice.from_draft ? element("mark", text) : text);
    }
    if (choice.finish_reason === "length") this.note("Cut off at the length limit.");
    if (following) chat.scrollTop = chat.scrollHeight;
  }

  note(text) {
    this.node.append(element("small", text));
  }
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !controller;
  byId("send").hidden = byId("clear").disabled = Boolean(controller);
}

async function ask(text) {
  const asked = [...messages, { role: "user", content: text }];
  const question = element("div", text, "user");
  const reply = new ReplyView();
  byId("chat").append(question, reply.node);
  reply.node.scrollIntoView({ block: "nearest" });
  setRunning(new AbortController());
  const body = { messages: asked, stream: true, stream_options: { include_usage: true }, report_drafts: true };
  try {
    const options = { method: "POST", body: JSON.stringify(body), signal: running.signal };
    for await (const chunk of chunksOf(await request("v1/chat/completions", options))) {
      if (chunk.error) throw new Error(chunk.error.message);
      chunk.choices.forEach((choice) => reply.add(choice));
      showFigures(chunk);
    }
  } catch (error) {
    if (!running.signal.aborted) {
      // The question goes back into the box, to be sent again.
      question.remove();
      reply.node.remove();
      byId("question").value = [text, byId("question").value].filter(Boolean).join("\n");
      throw error;
    }
    reply.note("Stopped.");
  } finally {
    setRunning(null);
  }
  messages = [...asked, reply.message];
  await refreshStats();
}

function reportingErrors(action) {
  return (event) => {
    event?.preventDefault();
    show("error", "");
    action().catch((error) => show("error", error.message));
  };
}

byId("ask-form").onsubmit = reportingErrors(async () => {
  if (running) return;
  const text = byId("question").value;
  byId("question").value = "";
  await ask(text);
});
byId("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask-form").requestSubmit();
};
byId("key-form").onsubmit = reportingErrors(async () => {
  apiKey = byId("key").value.trim();
  await refreshStats();
});
byId("stop").onclick = () => running.abort();
byId("clear").onclick = () => {
  messages = [];
  byId("chat").replaceChildren();
};

reportingErrors(refreshStats)();
setInterval(() => {
  if (!document.hidden && byId("key-form").hidden) refreshStats().catch(() => show("slots", "no answer"));
}, STATS_INTERVAL_MS);
