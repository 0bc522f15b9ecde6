// The settings panel. An empty field is not sent, so the server's default applies; that shows as its placeholder.
import { byId, element, stored } from "./dom.js";

const ALTERNATIVES = 5;

const form = byId("settings");
const toggle = byId("show-settings");
const fields = [...form.querySelectorAll("[name]")];
const saved = stored("localStorage", "settings");
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

function addSlider(field) {
  const [min, max, step] = field.dataset.slider.split(" ");
  const slider = element("input", { type: "range", min, max, step, ariaLabel: field.parentElement.textContent.trim() });
  slider.oninput = () => (field.value = slider.value);
  field.parentElement.after(slider);
  return () => (slider.value = field.value || field.placeholder);
}

const sliderUpdates = fields.filter((field) => field.dataset.slider).map(addSlider);

function changed() {
  for (const update of sliderUpdates) update();
  saved.save(Object.fromEntries(fields.map((field) => [field.name, field[property(field)]])));
}

function show(open) {
  form.hidden = !open;
  toggle.ariaExpanded = open;
}

export function showDefaults(sampling) {
  for (const field of fields.filter((field) => field.name in sampling)) {
    field.placeholder = Number(sampling[field.name].toPrecision(6));
  }
  changed();
}

// Shows what is wrong, if anything is.
export function settingsAreValid() {
  if (!form.checkValidity()) show(true);
  return form.reportValidity();
}

export function requestFor(messages) {
  const { system, thinking, probabilities } = form.elements;
  const numbers = fields.filter((field) => field.type === "number" && field.value !== "");
  return {
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    ...Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
    ...(thinking.value && { chat_template_kwargs: { enable_thinking: thinking.value === "on" } }),
    ...(probabilities.checked && { logprobs: true, top_logprobs: ALTERNATIVES }),
  };
}

const values = saved.load() ?? {};
for (const field of fields) field[property(field)] = values[field.name] ?? field[property(field)];
form.oninput = form.onchange = changed;
form.onreset = () => setTimeout(changed);
toggle.onclick = () => show(form.hidden);
