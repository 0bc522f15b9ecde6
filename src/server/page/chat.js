// The conversation: sending, streaming, stopping and retrying. It lasts as long as the tab.
import { streamChat } from "./api.js";
import { byId, element, stored } from "./dom.js";
import { Reply } from "./reply.js";
import { requestFor, settingsAreValid } from "./settings.js";
import { watchServer } from "./status.js";

const log = byId("messages");
const scroller = byId("scroller");
const prompt = byId("prompt");
const saved = stored("sessionStorage", "conversation");

const messages = [];
let running = null; // the AbortController of the reply that is streaming
let following = true; // whether the reader is at the end, and so is kept there

function addQuestion(message) {
  messages.push(message);
  log.append(element("article", { className: "question", dir: "auto" }, message.content));
}

function addReply(message) {
  const reply = new Reply(message, retry);
  messages.push(message);
  log.append(reply.node);
  return reply;
}

// Many templates demand that roles alternate, so a question that got no answer is left out.
function history() {
  const answered = (message, index) => (message.role === "user" ? (messages[index + 1] ?? message) : message).content;
  return messages.filter(answered).map(({ role, content }) => ({ role, content }));
}

function setRunning(reply, controller) {
  running = controller;
  reply.node.ariaBusy = byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
  reply.render();
  saved.save(messages);
}

async function generate() {
  const request = requestFor(history());
  const reply = addReply({ role: "assistant", reasoning: "", content: "" });
  const controller = new AbortController();
  following = true;
  setRunning(reply, controller);
  let frame = null;
  try {
    for await (const chunk of streamChat(request, controller.signal)) {
      reply.take(chunk);
      frame ??= requestAnimationFrame(() => {
        frame = null;
        reply.render();
      });
    }
  } catch (error) {
    if (controller.signal.aborted) reply.message.ending = "stopped";
    else reply.message.error = error instanceof TypeError ? "The server cannot be reached." : error.message;
  }
  setRunning(reply, null);
}

function retry() {
  if (running || !settingsAreValid()) return;
  messages.pop();
  log.lastChild.remove();
  generate();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !prompt.value.trim() || !settingsAreValid()) return;
  addQuestion({ role: "user", content: prompt.value });
  prompt.value = "";
  prompt.focus();
  fitPrompt();
  generate();
};
prompt.oninput = fitPrompt;
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
byId("new-chat").onclick = () => {
  running?.abort();
  messages.length = 0;
  log.replaceChildren();
  saved.save(messages);
  prompt.focus();
};
window.onpagehide = () => saved.save(messages);

let lastScroll = 0;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= lastScroll);
  lastScroll = scroller.scrollTop;
};
// Unfolding a finished thought should leave the reader at its start.
log.addEventListener("click", () => (following &&= running !== null));
new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight)).observe(log);

for (const message of saved.load() ?? []) (message.role === "user" ? addQuestion : addReply)(message);
watchServer();
