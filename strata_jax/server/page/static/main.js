// Joins the parts: which chat is open, and what sending, editing and regenerating do to it.

import { Chat, newId } from "./chat.js";
import { ChatList } from "./chat_list.js";
import { Composer } from "./composer.js";
import { Connection } from "./connection.js";
import { byId, throttled } from "./dom.js";
import {
  findChat,
  loadAttached,
  loadUnsent,
  onChatChangedElsewhere,
  removeUnusedPictures,
  saveAttached,
  saveChat,
  saveUnsent,
} from "./library.js";
import { showLastReply } from "./monitor.js";
import { savePicture } from "./picture_store.js";
import { readPicture } from "./pictures.js";
import { clearProblem, showProblem } from "./problems.js";
import { Reply, emptyReply } from "./reply.js";
import { loadSettings, setUpSettings } from "./settings.js";
import { Transcript } from "./transcript.js";

const DRAW_EVERY_MS = 30;
const SAVE_EVERY_MS = 1000;
const CANNOT_SEE = "This model takes no pictures. If it has a picture encoder, restart the server with --mmproj.";

let openChat = new Chat();
const replies = new Map(); // by chat, those that are being written; one goes on while another chat is open

const transcript = new Transcript({ edit, regenerate, choose });
const composer = new Composer({
  onInput: (text) => saveUnsent(openChat, text),
  onSend: send,
  onStop: () => replies.get(openChat)?.stop(),
  onFiles: attach,
  onRemovePicture({ id }) {
    const others = loadAttached(openChat).filter((picture) => picture.id !== id);
    setAttached(openChat, others);
    composer.focus();
    removeUnusedPictures();
  },
});
const chatList = new ChatList({
  onOpen: () => composer.focus(),
  onDelete(chat) {
    replies.get(chat)?.stop();
    if (chat === openChat) open(new Chat());
    else drawAll();
  },
});
const connection = new Connection({ onConnected: drawChat, onKeyAccepted: () => composer.focus() });

function drawChat() {
  transcript.show(openChat, { reply: replies.get(openChat), markDrafts: byId("mark-drafts").checked });
  showLastReply(openChat.path.at(-1)?.figures ?? {}, connection.maxContext);
  composer.isBusy = replies.has(openChat);
  byId("attach").hidden = !connection.sees;
}

function drawAll() {
  const isStarted = openChat.messages.length > 0;
  history.replaceState(null, "", isStarted ? `#${openChat.id}` : "#");
  document.title = isStarted ? `${openChat.title} · strata-jax` : "strata-jax";
  chatList.show(openChat);
  drawChat();
}

function open(chat) {
  openChat = chat;
  composer.text = loadUnsent(chat);
  composer.pictures = loadAttached(chat);
  clearProblem("request");
  clearProblem("attaching");
  drawAll();
  transcript.scrollToEnd();
}

function openFromAddress() {
  open(findChat(location.hash.slice(1)) ?? new Chat());
}

function saveUnlessDeleted(chat) {
  if (findChat(chat.id) === chat) saveChat(chat);
}

/** Have the model answer a message. `onNothing` is called if that fails before any of the reply has come. */
async function answer(chat, questionId, onNothing = () => {}) {
  const reply = new Reply(chat.add(questionId, emptyReply()));
  const drawSoon = throttled(drawChat, DRAW_EVERY_MS);
  const saveSoon = throttled(() => saveUnlessDeleted(chat), SAVE_EVERY_MS);
  replies.set(chat, reply);
  saveChat(chat);
  clearProblem("request");
  drawAll();
  transcript.scrollToEnd();
  composer.focus();
  try {
    await reply.write({
      history: chat.path.slice(0, -1),
      settings: loadSettings(),
      maxContext: connection.maxContext,
      onChange() {
        drawSoon();
        saveSoon();
      },
    });
  } catch (error) {
    if (!reply.message.content && !reply.message.reasoning) onNothing();
    connection.report(error);
  }
  replies.delete(chat);
  saveUnlessDeleted(chat);
  if (chat.messages.length) drawChat();
  else drawAll();
}

function setAttached(chat, pictures) {
  saveAttached(chat, pictures);
  composer.pictures = loadAttached(openChat);
}

async function attach(files) {
  const chat = openChat;
  const unread = [];
  clearProblem("attaching");
  if (connection.sees === false) return showProblem("attaching", CANNOT_SEE);
  for (const file of files) {
    const url = await readPicture(file).catch(() => null);
    if (!url) {
      unread.push(file.name);
      continue;
    }
    const picture = { id: newId(), name: file.name || "Picture" };
    const saved = savePicture(picture.id, url);
    setAttached(chat, [...loadAttached(chat), picture]);
    await saved;
  }
  if (unread.length) showProblem("attaching", `Not a picture that this browser can read: ${unread.join(", ")}.`);
}

function send(text) {
  const chat = openChat;
  const pictures = loadAttached(chat);
  clearProblem("attaching");
  setAttached(chat, []);
  composer.text = "";
  saveUnsent(chat, "");
  const question = chat.add(chat.leaf, { role: "user", content: text, pictures });
  answer(chat, question.id, function putBackInTheBox() {
    const typedSince = loadUnsent(chat);
    const attachedSince = loadAttached(chat);
    saveUnsent(chat, "");
    saveAttached(chat, []);
    chat.removeNewest(); // the reply
    chat.removeNewest(); // the question
    saveUnsent(chat, [text, typedSince, loadUnsent(chat)].filter(Boolean).join("\n"));
    setAttached(chat, [...pictures, ...attachedSince, ...loadAttached(chat)]);
    composer.text = loadUnsent(openChat);
  });
}

function regenerate(message) {
  const chat = openChat;
  const shownBefore = chat.leaf;
  answer(chat, message.parent, function showWhatWasThere() {
    chat.removeNewest();
    chat.leaf = shownBefore;
  });
}

function edit(message, content) {
  const { role, parent, pictures } = message;
  if (role === "user") return answer(openChat, openChat.add(parent, { role, content, pictures }).id);
  openChat.add(parent, { ...emptyReply(), reasoning: message.reasoning, content, ending: "complete" });
  saveChat(openChat);
  drawAll();
  composer.focus();
}

function choose(message) {
  openChat.choose(message);
  saveChat(openChat);
  drawChat();
  transcript.viewOf(message).focusVersions();
}

onChatChangedElsewhere((id) => {
  const beingWritten = [...replies.keys()].find((chat) => chat.id === id);
  if (beingWritten) {
    beingWritten.id = newId(); // both tabs have changed it, so ours becomes a chat of its own
    saveChat(beingWritten);
  }
  if (openChat.id === id) openChat = findChat(id) ?? new Chat();
  drawAll();
});
addEventListener("hashchange", openFromAddress);
addEventListener("beforeunload", () => {
  for (const [chat, reply] of replies) {
    reply.stop(); // or the browser's cutting the connection would look like the server's failure
    saveUnlessDeleted(chat);
  }
});
addEventListener("pagehide", () => [...replies.keys()].forEach(saveUnlessDeleted)); // phones send only this
byId("mark-drafts").onchange = drawChat;
byId("base-url").textContent = new URL("v1", location).href;
setUpSettings({ onKeyForgotten: () => connection.refresh() });
openFromAddress();
removeUnusedPictures();
connection.refresh();
