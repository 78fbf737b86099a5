// Draws the conversation from events. Everything is put on the page as text, never as HTML.
export function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

const label = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export class Transcript {
  waiting = new Map(); // The cards of the orders whose outcome is not known, by call id.
  #tools = new Map();
  #reply = null;

  constructor(element, decide) {
    Object.assign(this, { element, decide });
  }

  get messages() {
    return this.element.querySelectorAll(".user").length;
  }

  replace(events) {
    this.element.replaceChildren();
    this.waiting.clear();
    this.#tools.clear();
    this.#reply = null;
    for (const event of events) this[event.type]?.(event);
    this.scroll();
  }

  draw(event) {
    const { scrollHeight, scrollTop, clientHeight } = this.element;
    this[event.type]?.(event);
    if (scrollHeight - scrollTop - clientHeight < 40) this.scroll(); // Unless the reader has scrolled up.
  }

  scroll() {
    this.element.scrollTop = this.element.scrollHeight;
  }

  // The bubble that the assistant is writing in.
  get reply() {
    return (this.#reply ??= add(this.element, "div", "assistant"));
  }

  endReply() {
    if (!this.#reply?.hasChildNodes()) this.#reply?.remove();
    this.#reply = null;
  }

  // Each method from here on is named for the event that it takes.
  user({ text }) {
    this.endReply();
    add(add(this.element, "div", "user"), "p", "", text);
  }

  text({ text }) {
    const last = this.reply.lastElementChild;
    (last?.matches(".text") ? last : add(this.reply, "p", "text")).append(text);
  }

  restart({ keep }) {
    let room = keep.length;
    for (const paragraph of this.reply.querySelectorAll(".text")) {
      paragraph.textContent = paragraph.textContent.slice(0, room);
      room -= paragraph.textContent.length;
      if (!paragraph.textContent) paragraph.remove();
    }
    add(this.reply, "p", "notice", "The first answer broke off, so this one starts afresh.");
  }

  tool_progress({ call_id, name, state, is_error }) {
    if (this.waiting.has(call_id)) {
      if (state === "completed" && !is_error) this.outcome({ call_id, placed: true });
      return;
    }
    const key = call_id ?? name;
    if (!this.#tools.has(key)) this.#tools.set(key, add(this.reply, "p", "", label(name)));
    this.#tools.get(key).className = `tool ${is_error ? "failed" : state}`;
  }

  input_required({ call_id, name, arguments: values }) {
    if (this.waiting.has(call_id)) return;
    const card = add(this.reply, "div", "approval");
    add(card, "strong", "", `${label(name)}?`);
    const list = add(card, "dl");
    for (const [key, value] of Object.entries(values ?? {})) {
      add(list, "dt", "", key);
      add(list, "dd", "", typeof value === "string" ? value : JSON.stringify(value));
    }
    const choices = add(card, "div", "choices");
    add(choices, "button", "primary", "Approve").onclick = () => this.decide(call_id, true);
    add(choices, "button", "", "Deny").onclick = () => this.decide(call_id, false);
    this.waiting.set(call_id, card);
  }

  // Only the server's word settles a card. A press does not, since it may never arrive.
  outcome({ call_id, placed }) {
    const card = this.waiting.get(call_id);
    card.querySelector(".choices").remove();
    add(card, "p", placed ? "verdict placed" : "verdict", placed ? "Order placed" : "Not ordered");
    this.waiting.delete(call_id);
    if (card.parentElement === this.#reply) this.endReply();
  }

  unfinished({ text }) {
    if (text) add(this.element, "div", "assistant unfinished", `${text.trimEnd()}…`);
  }
}
