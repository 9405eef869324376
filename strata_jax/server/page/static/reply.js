// Writes a reply into its message, as the server streams it.

import { streamChat } from "./api.js";
import { loadPicture } from "./picture_store.js";

const TEXT_FIELDS = { reasoning: "reasoning_content", content: "content" }; // ours, and the protocol's
const LOST_PICTURE = "(The user sent a picture here, which the browser no longer has.)";

export function emptyReply() {
  return {
    role: "assistant",
    content: "",
    reasoning: "",
    drafted: { content: [], reasoning: [] }, // the spans of each text that were accepted drafts
    figures: {},
    // Then "complete", "stopped", "failed", "length" or "context". After a reload it stays "unfinished".
    ending: "unfinished",
  };
}

export class Reply {
  progress = null; // of reading the prompt: { processed, total }
  #controller = new AbortController();
  #sentAt = performance.now();

  constructor(message) {
    this.message = message;
  }

  stop() {
    this.#controller.abort();
  }

  /** If this fails, the message keeps what has arrived. */
  async write({ history, settings, maxContext, onChange }) {
    const { message } = this;
    try {
      for await (const chunk of streamChat(await requestBody(history, settings), this.#controller.signal)) {
        this.#take(chunk);
        onChange();
      }
    } catch (error) {
      message.ending = this.#controller.signal.aborted ? "stopped" : "failed";
      if (message.ending === "failed") throw error;
    }
    if (message.ending === "length" && message.figures.totalTokens >= maxContext) message.ending = "context";
  }

  #take({ choices, usage, timings, prompt_progress }) {
    const { figures } = this.message;
    this.progress = prompt_progress ?? this.progress;
    if (timings) {
      figures.tokensPerSecond = timings.predicted_per_second;
      figures.draftsOffered = timings.draft_n;
      figures.draftsAccepted = timings.draft_n_accepted;
      figures.reusedTokens = timings.cache_n;
      figures.promptTokens = timings.cache_n + timings.prompt_n;
    }
    if (usage) figures.totalTokens = usage.total_tokens;
    for (const choice of choices) {
      for (const [field, name] of Object.entries(TEXT_FIELDS)) {
        if (choice.delta?.[name]) this.#append(field, choice.delta[name], choice.from_draft);
      }
      if (choice.finish_reason) this.message.ending = choice.finish_reason === "length" ? "length" : "complete";
    }
  }

  #append(field, text, wasDrafted) {
    const { message } = this;
    message.figures.firstTokenMs ??= performance.now() - this.#sentAt; // timed here, so a wait in the queue counts
    const start = message[field].length;
    message[field] += text;
    if (!wasDrafted) return;
    const spans = message.drafted[field];
    if (spans.at(-1)?.end === start) spans.at(-1).end += text.length;
    else spans.push({ start, end: start + text.length });
  }
}

async function picturePart({ id }) {
  const url = await loadPicture(id);
  return url ? { type: "image_url", image_url: { url } } : { type: "text", text: LOST_PICTURE };
}

async function inProtocol({ role, content, reasoning, pictures = [] }) {
  const parts = [...(await Promise.all(pictures.map(picturePart))), { type: "text", text: content }];
  return { role, content: pictures.length ? parts : content, reasoning_content: reasoning || undefined };
}

async function requestBody(history, { system, temperature, maxTokens, reasoning }) {
  const messages = await Promise.all(history.map(inProtocol));
  return {
    messages: system?.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: temperature ? Number(temperature) : undefined, // settings are text, and "" is the server's choice
    max_tokens: maxTokens ? Number(maxTokens) : undefined,
    enable_thinking: reasoning ? reasoning === "on" : undefined,
    stream_options: { include_usage: true },
    report_drafts: true,
    return_progress: true,
    timings_per_token: true, // so that a reply that is stopped has its figures too
  };
}
