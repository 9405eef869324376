// Text enters the page as text nodes. The one exception is markdown.js, which sanitises.

export const byId = (id) => document.getElementById(id);

// There Enter is the only way to begin a line, and focus brings up a keyboard that hides the reply.
export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** It ignores the second half of a double click, which may have been meant for what lay there before. */
export function button(label, action, properties = {}) {
  const onclick = (event) => {
    if (event.detail <= 1) action(event.currentTarget);
  };
  return element("button", { type: "button", onclick, ...properties }, label);
}

export function copyButton(textToCopy, ariaLabel) {
  async function copy(node) {
    node.textContent = (await writeToClipboard(textToCopy())) ? "Copied" : "The browser refused";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  }
  return button("Copy", copy, { ariaLabel });
}

async function writeToClipboard(text) {
  if (navigator.clipboard)
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  // Over plain HTTP from another machine, such as a phone, browsers offer only the older call.
  const focused = document.activeElement;
  const holder = element("textarea", { value: text, readOnly: true, className: "offscreen" });
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused.focus();
  return copied;
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    const confirmsInputMethod = event.isComposing || event.keyCode === 229; // Safari gives only the latter
    if (event.key !== "Enter" || event.shiftKey || confirmsInputMethod || isTouchScreen()) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export function onEscape(node, action) {
  node.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) action();
  });
}

/** Like `replaceChildren`, but nodes that stay are not touched, so they keep their focus and selection. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Calls become one call soon after, and `work` is given about a fifth of the time at most, however long it takes. */
export function throttled(work, leastPauseMs) {
  let timer = null;
  let pauseMs = leastPauseMs;
  return () => {
    timer ??= setTimeout(() => {
      timer = null;
      const began = performance.now();
      work();
      pauseMs = Math.max(leastPauseMs, 4 * (performance.now() - began));
    }, pauseMs);
  };
}
