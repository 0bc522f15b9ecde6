// The calls to the server, and the API key. Paths are relative, so that a proxy may add a prefix.
import { byId, stored } from "./dom.js";

const savedKey = stored("sessionStorage", "key");
let key = savedKey.load();

function askForKey() {
  const dialog = byId("key-dialog");
  if (!dialog.open) {
    byId("key-note").textContent = key ? "That key was refused. Try again." : "Enter the value of its --api-key flag.";
    byId("key").value = "";
    dialog.showModal();
  }
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true })).then(() => {
    key = byId("key").value.trim();
    savedKey.save(key);
  });
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) return askForKey().then(() => call(path, options));
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function serverInfo() {
  return (await call("server_info")).json();
}

// Yields the chunks of a streamed chat completion.
export async function* streamChat(request, signal) {
  const options = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const body = JSON.stringify({ ...request, ...options });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
