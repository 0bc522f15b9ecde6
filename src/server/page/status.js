// The model's description, and the server's live speed and cache use.
import { serverInfo } from "./api.js";
import { byId, count, element } from "./dom.js";
import { showDefaults } from "./settings.js";

const INTERVAL_MS = 1000;

function describe(info) {
  document.title = `${info.model_name} · isobit`;
  byId("model").textContent = byId("model").title = byId("welcome-model").textContent = info.model_name;
  const facts = {
    Device: info.device,
    Weights: info.weight_formats,
    Precision: info.dtype,
    Context: `${count(info.max_model_len)} tokens`,
  };
  const rows = Object.entries(facts).flatMap(([name, fact]) => [element("dt", {}, name), element("dd", {}, fact)]);
  byId("facts").replaceChildren(...rows);
  byId("cache").title = `Room for ${count(info.cache_tokens)} tokens`;
  showDefaults(info.default_sampling);
}

function showActivity(state, text) {
  Object.assign(byId("activity"), { className: state, textContent: text });
  byId("cache").hidden = state === "down";
}

function showLoad(info, previous) {
  const waiting = info.waiting > 0 ? `, ${count(info.waiting)} waiting` : "";
  if (!info.healthy) showActivity("down", "The device has failed");
  else if (info.running + info.waiting > 0) showActivity("busy", `${count(info.running)} running${waiting}`);
  else showActivity("idle", "Idle");

  const speed = previous && (1000 * (info.generated_tokens - previous.generated_tokens)) / (info.time - previous.time);
  byId("speed").textContent = speed > 0 ? `${count(speed)} tokens/s` : "";
  byId("cache-bar").value = info.cache_usage;
  byId("cache-share").textContent = `${(100 * info.cache_usage).toFixed(1)}%`;
}

export async function watchServer() {
  for (let previous = null; ; await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS))) {
    if (document.hidden && previous) continue;
    try {
      const info = { ...(await serverInfo()), time: performance.now() };
      if (info.model_name !== previous?.model_name) describe(info);
      showLoad(info, previous);
      previous = info;
    } catch {
      showActivity("down", "Offline");
      byId("speed").textContent = "";
      previous = null;
    }
  }
}
