// A chat is a tree of messages. Editing or regenerating one adds a version beside it, so nothing is lost.

const TITLE_LENGTH = 80;

export const newId = () => Date.now().toString(36) + Math.random().toString(36).slice(2, 8);

export class Chat {
  /** `messages` are in order of age. `leaf` is the id of the last one that is shown. */
  constructor({ id = newId(), messages = [], leaf = null, updated = Date.now() } = {}) {
    Object.assign(this, { id, messages, leaf, updated });
  }

  get title() {
    const [{ content, pictures }] = this.messages;
    return (content.trim() || pictures?.[0]?.name || "").slice(0, TITLE_LENGTH);
  }

  /** Of all its messages, shown or not. */
  get pictures() {
    return this.messages.flatMap((message) => message.pictures ?? []);
  }

  /** The messages that are shown, from the first. */
  get path() {
    const byId = new Map(this.messages.map((message) => [message.id, message]));
    const path = [];
    for (let message = byId.get(this.leaf); message; message = byId.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** For each message's parent, the versions that follow it. */
  get versions() {
    return Map.groupBy(this.messages, (message) => message.parent);
  }

  add(parent, fields) {
    const message = { id: newId(), parent, ...fields };
    this.messages.push(message);
    this.leaf = message.id;
    this.updated = Date.now();
    return message;
  }

  /** Take back the message that was added last. */
  removeNewest() {
    this.leaf = this.messages.pop().parent;
  }

  /** Show this version, and the newest of all that follows it. */
  choose(message) {
    const versions = this.versions;
    this.leaf = message.id;
    while (versions.has(this.leaf)) this.leaf = versions.get(this.leaf).at(-1).id;
  }
}
