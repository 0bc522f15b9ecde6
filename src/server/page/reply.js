// One of the model's replies on the page: its reasoning, its answer or tokens, and its figures.
import { copyButton, count, element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { TokenView } from "./tokens.js";

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

function figuresOf({ tokens, speed, firstTokenMs, promptTokens, cachedTokens, ending }) {
  return [
    tokens && `${count(tokens)} token${tokens === 1 ? "" : "s"}`,
    speed && `${count(speed)} tokens/s`,
    firstTokenMs && `first in ${duration(firstTokenMs)}`,
    promptTokens && `prompt ${count(promptTokens)}${cachedTokens ? ` (${count(cachedTokens)} cached)` : ""}`,
    ending,
  ].filter(Boolean);
}

export class Reply {
  #summary = element("summary");
  #reasoning = element("div", { className: "markdown" });
  #thought = element("details", {}, this.#summary, this.#reasoning);
  #answer = element("div", { className: "markdown answer" });
  #error = element("p", { className: "error", role: "alert" });
  #figures = element("span", { className: "figures" });
  #tokens = null;
  #asked = performance.now();
  #first = null;

  // `message` is plain data, so that it can be stored.
  constructor(message, retry) {
    this.message = message;
    const again = element("button", { className: "quiet retry", onclick: retry }, "Retry");
    const footer = element("footer", {}, this.#figures, copyButton(() => message.content), again);
    this.node = element("article", { className: "reply" }, this.#thought, this.#answer, this.#error, footer);
    this.#thought.ontoggle = () => this.render();
    this.render();
  }

  take({ choices: [choice], usage }) {
    const { message } = this;
    const now = performance.now();
    message.reasoning += choice?.delta.reasoning ?? "";
    message.content += choice?.delta.content ?? "";
    if (choice?.delta.reasoning) message.thoughtMs = now - this.#asked;
    if (choice?.finish_reason === "length") message.ending = "reached the token limit";
    for (const score of choice?.logprobs?.content ?? []) this.#tokenView().add(score);
    if (!usage?.completion_tokens) return;

    this.#first ??= { time: now, tokens: usage.completion_tokens };
    Object.assign(message, {
      tokens: usage.completion_tokens,
      // Chunks that arrive together say nothing about speed.
      speed: now - this.#first.time > 20 && (1000 * (usage.completion_tokens - this.#first.tokens)) / (now - this.#first.time),
      firstTokenMs: this.#first.time - this.#asked,
      promptTokens: usage.prompt_tokens,
      cachedTokens: usage.prompt_tokens_details?.cached_tokens,
    });
  }

  render() {
    const { reasoning, content, thoughtMs, error } = this.message;
    const isThinking = this.node.ariaBusy === "true" && !content;
    this.#thought.hidden = !reasoning.trim();
    this.#summary.textContent = isThinking ? "Thinking…" : `Thought for ${duration(thoughtMs)}`;
    if (this.#thought.open) renderMarkdown(this.#reasoning, reasoning);
    renderMarkdown(this.#answer, content);
    this.#error.textContent = error ?? "";
    this.#figures.replaceChildren(...figuresOf(this.message).map((figure) => element("span", {}, figure)));
  }

  #tokenView() {
    if (this.#tokens) return this.#tokens;
    this.#tokens = new TokenView();
    this.#answer.after(this.#tokens.node);
    const button = element("button", { className: "quiet view" });
    button.onclick = () => (button.textContent = this.node.classList.toggle("as-tokens") ? "Show text" : "Show tokens");
    button.onclick();
    this.#figures.after(button);
    return this.#tokens;
  }
}
