export const byId = (id) => document.getElementById(id);

// Children that are strings become text, never markup.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const count = (number) => Math.round(number).toLocaleString("en");

export function copyButton(text) {
  const button = element("button", { className: "quiet" }, "Copy");
  button.onclick = () => {
    // navigator.clipboard does not exist on plain HTTP, which is how a server on another machine is usually reached.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    button.textContent = document.execCommand("copy") ? "Copied" : "Cannot copy";
    document.removeEventListener("copy", fill);
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

// A JSON value in "localStorage" or "sessionStorage". The page works on where storage is blocked or full.
export function stored(area, name) {
  const key = `isobit.${name}`;
  const attempt = (action) => {
    try {
      return action(window[area]);
    } catch {
      return null;
    }
  };
  return {
    load: () => attempt((storage) => JSON.parse(storage.getItem(key))),
    save: (value) => attempt((storage) => storage.setItem(key, JSON.stringify(value))),
  };
}
