// The box for a message. Send and Stop each keep their own place, so a double click on one never hits the other.

import { byId, fitHeight, isTouchScreen, onEscape, submitOnEnter } from "./dom.js";
import { onFilesGiven, pictureItem } from "./pictures.js";

export class Composer {
  #box = byId("question");
  #isBusy = false;
  #unreadBatches = 0; // of files; a message waits for them
  #onRemovePicture;

  constructor({ onInput, onSend, onStop, onFiles, onRemovePicture }) {
    this.#onRemovePicture = onRemovePicture;
    onFilesGiven(async (files) => {
      this.#unreadBatches++;
      this.#refresh();
      await onFiles(files);
      this.#unreadBatches--;
      this.#refresh();
      this.focus();
    });
    this.#box.oninput = () => {
      this.#refresh();
      onInput(this.#box.value);
    };
    onEscape(this.#box, onStop);
    submitOnEnter(this.#box);
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#canSend) onSend(this.#box.value);
    };
    byId("stop").onclick = () => {
      onStop();
      this.focus();
    };
    // A press on a disabled button, as the second of a double click is, would take the focus from the box.
    byId("composer").onmousedown = (event) => {
      if (event.target !== this.#box) event.preventDefault();
    };
    addEventListener("resize", () => fitHeight(this.#box));
  }

  set text(text) {
    this.#box.value = text;
    this.#refresh();
  }

  set pictures(pictures) {
    byId("attached").replaceChildren(...pictures.map((picture) => pictureItem(picture, this.#onRemovePicture)));
    this.#refresh();
  }

  set isBusy(isBusy) {
    if (isBusy === this.#isBusy) return;
    this.#isBusy = isBusy;
    this.#refresh();
  }

  focus() {
    if (!isTouchScreen()) this.#box.focus();
  }

  get #canSend() {
    const isEmpty = this.#box.value.trim() === "" && !byId("attached").hasChildNodes();
    return !this.#isBusy && !this.#unreadBatches && !isEmpty;
  }

  #refresh() {
    byId("send").disabled = !this.#canSend;
    byId("stop").disabled = !this.#isBusy;
    fitHeight(this.#box);
  }
}
