// Requests to the server. Whatever goes wrong becomes a ServerError, in words for the user.

import { load, save } from "./storage.js";

export const CONTEXT_ADVICE = "Start a new chat, shorten a message, or restart the server with a larger --max-context.";
const NO_ANSWER = "The server does not answer. Check that strata-jax serve is running; this page keeps trying.";
const JSON_TIMEOUT_MS = 10_000;

export class ServerError extends Error {}

export class KeyError extends ServerError {}

export class LoadingError extends ServerError {}

export const hasKey = () => load("key") !== null;

export const setKey = (key) => save("key", key.trim() || null);

function keyHeader() {
  if (!hasKey()) return {};
  // A header holds bytes, and `fetch` takes each as a character.
  return { "x-api-key": String.fromCharCode(...new TextEncoder().encode(load("key"))) };
}

function explained({ code, message }) {
  if (code === "model_loading") return new LoadingError(`The server is starting: ${message}. This page keeps trying.`);
  if (code !== "context_length_exceeded") return new ServerError(`The server says: ${message}`);
  return new ServerError(`This chat no longer fits the model's context. ${CONTEXT_ADVICE}`);
}

function notOurs(response) {
  const answer = `Something other than strata-jax answered, such as a proxy (HTTP ${response.status}).`;
  return new ServerError(`${answer} Check that strata-jax serve is running.`);
}

async function request(path, contentType, options) {
  const headers = { "Content-Type": "application/json", ...keyHeader() };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError(NO_ANSWER);
  });
  if (response.ok && response.headers.get("Content-Type")?.startsWith(contentType)) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (!error?.message) throw notOurs(response);
  if (response.status !== 401) throw explained(error);
  throw new KeyError(headers["x-api-key"] ? "That is not the server's API key." : "Enter the server's API key.");
}

export async function fetchJson(path) {
  const response = await request(path, "application/json", { signal: AbortSignal.timeout(JSON_TIMEOUT_MS) });
  return response.json().catch(() => {
    throw new ServerError(NO_ANSWER);
  });
}

/** The chunks of a streamed chat completion. A stream that ends before its "[DONE]" is an error. */
export async function* streamChat(body, signal) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
  const response = await request("v1/chat/completions", "text/event-stream", options);
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw explained(chunk.error);
    yield chunk;
  }
  throw new ServerError("The connection to the server broke before the reply had ended.");
}

/** They end where the connection does, whether it closed or broke. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split(/\r?\n/);
    unfinished = lines.pop();
    yield* lines;
  }
}
