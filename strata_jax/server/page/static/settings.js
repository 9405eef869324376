// The settings that go with every request. Each is text, as its field holds it.

import { fetchJson, hasKey, setKey } from "./api.js";
import { byId } from "./dom.js";
import { load, save } from "./storage.js";

export const loadSettings = () => load("settings") ?? {};

async function showServerDefaults(form) {
  const { temperature, n_predict } = (await fetchJson("props")).default_generation_settings.params;
  form.elements.temperature.placeholder = `The server's: ${temperature}`;
  form.elements.maxTokens.placeholder = `The server's: ${n_predict < 0 ? "until the context is full" : n_predict}`;
}

export function setUpSettings({ onKeyForgotten }) {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  byId("open-settings").onclick = () => {
    form.reset();
    for (const [name, value] of Object.entries(loadSettings())) form.elements[name].value = value;
    byId("forget-key").hidden = !hasKey();
    dialog.showModal();
    showServerDefaults(form).catch(() => {}); // connection.js reports a server that is away
  };
  form.onsubmit = () => save("settings", Object.fromEntries(new FormData(form)));
  byId("cancel-settings").onclick = () => dialog.close();
  byId("forget-key").onclick = () => {
    setKey("");
    dialog.close();
    onKeyForgotten();
  };
}
