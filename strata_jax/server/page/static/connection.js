// Keeps in touch with the server: asks for its figures, asks the user for its key, and says when it is away.

import { KeyError, LoadingError, ServerError, fetchJson, setKey } from "./api.js";
import { byId } from "./dom.js";
import { showStats, showStatsAreStale } from "./monitor.js";
import { clearProblem, showProblem } from "./problems.js";

const INTERVAL_MS = 1000;

export class Connection {
  maxContext = undefined;
  sees = undefined; // whether the model takes pictures
  #onConnected;
  #requests = 0;
  #unanswered = 0;
  #isAway = false;

  constructor({ onConnected, onKeyAccepted }) {
    this.#onConnected = onConnected;
    byId("key-form").onsubmit = async (event) => {
      event.preventDefault();
      setKey(byId("key").value);
      await this.refresh();
      if (byId("key-form").hidden) onKeyAccepted();
      else byId("key").select();
    };
    setInterval(() => {
      if (!document.hidden && !this.#unanswered && byId("key-form").hidden) this.refresh();
    }, INTERVAL_MS);
  }

  async refresh() {
    const number = ++this.#requests;
    this.#unanswered++;
    const answer = await fetchJson("stats").catch((error) => error);
    this.#unanswered--;
    if (number !== this.#requests) return; // a later one, perhaps with another key, has the last word
    this.#isAway = answer instanceof Error;
    if (this.#isAway) {
      clearProblem("request"); // this is its cause, and is cleared when the server is back
      showStatsAreStale(answer instanceof LoadingError ? "Loading" : "No answer");
      return this.report(answer);
    }
    byId("key-form").hidden = true;
    byId("key").value = "";
    if (answer.failure) showProblem("connection", `The engine has stopped: ${answer.failure}. Restart the server.`);
    else clearProblem("connection");
    showStats(answer);
    if (this.maxContext === answer.max_context && this.sees === answer.sees) return;
    this.maxContext = answer.max_context;
    this.sees = answer.sees;
    this.#onConnected();
  }

  report(error) {
    if (!(error instanceof ServerError)) return showProblem("request", `The page failed: ${error.message}`);
    if (!(error instanceof KeyError)) return showProblem(this.#isAway ? "connection" : "request", error.message);
    clearProblem("connection");
    byId("key-request").textContent = error.message;
    byId("key-form").hidden = false;
    byId("key").focus();
  }
}
