// Talks to the server, which holds the conversation. When in doubt, the page reads it from there again.
import { Transcript, add } from "./transcript.js";

const byId = (id) => document.getElementById(id);
const [shopMenu, status, input, stop] = ["shop", "status", "text", "stop"].map(byId);
const transcript = new Transcript(byId("log"), decide);

const YES = /^(y|yes|yeah|yep|ok|okay|sure|approve|confirm|go ahead)(,? (please|thanks))?[.!]*$/i;
const NO = /^(n|no|nope|deny|cancel)(,? thanks)?[.!]*$/i;
const LOST = "The connection was lost.";

class Refusal extends Error {}

// The tab remembers the chosen shop, and the URL of its conversation with each shop.
const conversationKey = () => `conversation:${shopMenu.value}`;
const conversation = () => sessionStorage.getItem(conversationKey());

function setBusy(busy) {
  for (const control of document.querySelectorAll("button:not(#stop), select")) control.disabled = busy;
}

function tell(message = "", tryAgain = null) {
  status.replaceChildren(...(message ? [message] : []));
  if (tryAgain) add(status, "button", "", "Try again").onclick = tryAgain;
  if (message) transcript.scroll();
}

async function request(url, body, signal = AbortSignal.timeout(10_000)) {
  const post = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, { signal, ...(body && post) });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  if (typeof detail !== "string") throw new Error(LOST); // A proxy's page, and not the service's answer.
  throw Object.assign(new Refusal(detail), { status: response.status });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

// Shows the conversation as the server has it, and `problem` under it. Returns whether its last answer
// is whole, and throws if the server is out of reach.
async function refresh(problem = "") {
  let all = [];
  try {
    if (conversation()) all = await (await request(conversation())).json();
  } catch (error) {
    if (error.status !== 404) throw error;
    sessionStorage.removeItem(conversationKey());
    problem = error.message;
  }
  transcript.replace(all);
  const isWhole = all.at(-1)?.type !== "unfinished" || transcript.waiting.size > 0;
  const placed = all.findLast(({ type }) => type === "user" || type === "outcome")?.placed;
  if (isWhole) tell(problem);
  else tell(`${placed ? "Your order is placed. " : ""}${problem || "The answer was not finished."}`, retry);
  return isWhole;
}

// Posts to the conversation and draws the reply. `body.text`, if any, is the customer's message.
async function send(path, body) {
  const controller = new AbortController();
  const [messagesBefore, ordersBefore] = [transcript.messages, transcript.waiting.size];
  let [problem, accepted] = [LOST, false];
  tell();
  setBusy(true);
  stop.hidden = false;
  stop.onclick = () => controller.abort();
  transcript.endReply();
  if (body.text) transcript.user(body);
  transcript.reply.scrollIntoView();
  try {
    if (!conversation()) {
      const url = `api/shops/${shopMenu.value}/conversations`;
      const { id } = await (await request(url, {}, controller.signal)).json();
      sessionStorage.setItem(conversationKey(), `${url}/${id}`);
    }
    const response = await request(`${conversation()}/${path}`, body, controller.signal);
    accepted = true;
    for await (const event of events(response)) {
      transcript.draw(event);
      if (event.type === "input_required") setBusy(true); // The card's buttons wait for the end too.
      if (event.type === "error") problem = event.message;
      if (event.type === "done") {
        problem = ["length", "max_steps"].includes(event.finish_reason) ? "The answer was cut short." : "";
      }
    }
  } catch (error) {
    if (error instanceof Refusal) problem = error.message;
    if (controller.signal.aborted) problem = "Stopped.";
  }
  stop.hidden = true;
  transcript.endReply();
  try {
    const isWhole = problem || ordersBefore ? await refresh(problem) : true;
    accepted ||= transcript.messages > messagesBefore || transcript.waiting.size < ordersBefore;
    if (problem === LOST && accepted && isWhole) tell(); // Nothing was missed after all.
  } catch {
    if (body.text && !accepted) transcript.element.lastElementChild.remove();
    const unknown = ordersBefore && transcript.waiting.size > 0;
    const advice = "Your choice may not have arrived. Press it again: nothing is ordered twice.";
    if (unknown) tell(`${LOST} ${advice}`);
    else if (problem) tell(problem, accepted ? load : null);
  }
  if (body.text && !accepted) input.value = `${body.text} ${input.value}`.trim();
  setBusy(false);
}

function decide(id, approved) {
  send("decisions", { [id]: approved });
}

function retry() {
  transcript.element.querySelector(".unfinished:last-child")?.remove();
  send("retry", {});
}

// Returns whether the text was taken. A message would deny a waiting order, so none is sent meanwhile.
function say(text) {
  const waiting = [...transcript.waiting.keys()];
  if (waiting.length === 0) send("messages", { text });
  else if (waiting.length === 1 && (YES.test(text) || NO.test(text))) decide(waiting[0], YES.test(text));
  else {
    tell("Please approve or deny the order first.");
    return false;
  }
  return true;
}

async function load() {
  setBusy(true);
  try {
    const shops = await (await request("api/shops")).json();
    const shop = shops.find(({ id }) => id === sessionStorage.getItem("shop")) ?? shops[0];
    shopMenu.replaceChildren(...shops.map(({ id, name }) => new Option(name, id, false, id === shop.id)));
    await refresh();
    const [product] = shop.products;
    byId("suggestions").replaceChildren();
    for (const text of [`Do you have ${product} in stock?`, "How long does delivery take?", `Order 2 ${product}`]) {
      add(byId("suggestions"), "button", "", text).onclick = () => say(text);
    }
    transcript.scroll();
    setBusy(false);
  } catch {
    tell("The shop cannot be reached.", load);
  }
}

byId("form").onsubmit = (event) => {
  event.preventDefault();
  if (input.value.trim() && say(input.value.trim())) input.value = "";
};

shopMenu.onchange = () => {
  sessionStorage.setItem("shop", shopMenu.value);
  transcript.replace([]);
  load();
};

byId("new").onclick = () => {
  sessionStorage.removeItem(conversationKey());
  refresh();
};

load();
