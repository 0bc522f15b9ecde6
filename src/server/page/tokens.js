// A reply's tokens, shaded by how unlikely they were. Pointing at one lists its alternatives.
import { byId, element } from "./dom.js";

// The lowest probability of each shade.
const SHADES = [0.9, 0.6, 0.3, 0.1, 0];

const tooltip = byId("alternatives");
const scores = new WeakMap();

const shadeOf = (probability) => `token shade${SHADES.findIndex((lowest) => probability >= lowest)}`;
const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

function alternative({ token, logprob }, chosen) {
  const probability = Math.exp(logprob);
  return element(
    "div",
    { className: chosen ? "chosen" : "" },
    element("code", {}, visible(token)),
    element("progress", { value: probability }),
    element("span", {}, probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`),
  );
}

function alternativesTo(score) {
  const isChosen = (other) => other.token === score.token;
  const listed = score.top_logprobs.some(isChosen) ? score.top_logprobs : [...score.top_logprobs, score];
  return listed.map((other) => alternative(other, isChosen(other)));
}

document.addEventListener("pointerover", ({ target }) => {
  tooltip.hidden = !scores.has(target);
  if (tooltip.hidden) return;
  tooltip.replaceChildren(...scores.get(target).map((score) => element("section", {}, ...alternativesTo(score))));
  const { left, top, bottom } = target.getClientRects()[0];
  const fitsBelow = bottom + tooltip.offsetHeight + 12 < innerHeight;
  tooltip.style.left = `${Math.min(left, innerWidth - tooltip.offsetWidth - 8)}px`;
  tooltip.style.top = `${fitsBelow ? bottom + 6 : top - tooltip.offsetHeight - 6}px`;
});
document.addEventListener("wheel", () => (tooltip.hidden = true));

export class TokenView {
  #text = element("p", { dir: "auto" });
  #decoder = new TextDecoder();
  #pending = []; // tokens that end inside a character share its span

  constructor() {
    const legend = SHADES.map((lowest) =>
      element("span", { className: shadeOf(lowest) }, lowest > 0 ? `≥ ${100 * lowest}%` : "less"),
    );
    this.node = element("div", { className: "tokens" }, this.#text, element("div", { className: "legend" }, ...legend));
  }

  add(score) {
    this.#pending.push(score);
    const text = this.#decoder.decode(Uint8Array.from(score.bytes ?? []), { stream: true });
    if (!text) return;
    const probability = Math.exp(this.#pending.reduce((sum, { logprob }) => sum + logprob, 0));
    const node = element("span", { className: shadeOf(probability) }, text.replaceAll("\n", "↵\n"));
    scores.set(node, this.#pending.splice(0));
    this.#text.append(node);
  }
}
