// What the folder node and the gallery share: the routes, and small parts. A dataset is {folder, extension, recursive}.
import { api } from "../../scripts/api.js";
import { element } from "./panel.js";

document.head.append(
  Object.assign(document.createElement("link"), { rel: "stylesheet", href: new URL("gallery.css", import.meta.url) }),
);

const WRITES = ["save", "replace", "restore"];

export async function ask(action, dataset, more = {}, keepalive = false) {
  const body = JSON.stringify({ ...dataset, ...more });
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, keepalive };
  const response = await api.fetchApi(`/fovea/captions/${action}`, options).catch(() => {
    throw new Error("ComfyUI does not answer. Start it, and try again.");
  });
  if (response.ok && WRITES.includes(action)) {
    for (const list of document.querySelectorAll(".fovea-latest")) list.dispatchEvent(new Event("fovea-refresh"));
  }
  if (response.ok) return response.json();
  const { error = `ComfyUI answered ${response.status}. See its log.` } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error), { conflict: response.status === 409 });
}

export function thumbnail({ folder }, file, size = "small") {
  const frame = element("div", "fovea-thumbnail");
  const src = api.apiURL(`/fovea/thumbnail?${new URLSearchParams({ folder, file, size })}`);
  const image = Object.assign(new Image(), { loading: "lazy", draggable: false, alt: "", src });
  image.addEventListener("error", () => frame.replaceChildren("No preview"));
  frame.append(image);
  return frame;
}

export function button(label, title, onClick) {
  const made = Object.assign(element("button", "", label), { type: "button", title });
  made.addEventListener("click", onClick);
  return made;
}

export function row(className, ...children) {
  const made = element("div", className);
  made.append(...children);
  return made;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** The node's own values. Where one is wired in, only a run can tell: `ran` is the dataset of the last. */
export function datasetOf(node, ran) {
  const names = ["folder", "extension", "recursive"];
  const isWired = (name) => node.inputs.some((input) => input.name === name && input.link != null);
  if (!ran && names.some(isWired)) throw new Error("The folder or its options are wired in. Run the workflow once.");
  const valueOf = (name) => (isWired(name) ? ran[name] : node.widgets.find((widget) => widget.name === name).value);
  return Object.fromEntries(names.map((name) => [name, valueOf(name)]));
}
