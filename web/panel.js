// The answer on the node. A model's words are only ever put into textContent, never into markup.
import { app } from "../../scripts/app.js";
import { followNode } from "./runs.js";

// The least height of the panel, and the width of a new node.
const SIZES = {
  FoveaLoadModel: [100, 380],
  FoveaGenerate: [200, 440],
  FoveaCaptionFolder: [120, 440],
  FoveaEnhancePrompt: [170, 400],
  FoveaJsonField: [80, 300],
  FoveaDetect: [110, 360],
  FoveaCompareBackends: [240, 520],
};

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Puts an element on a node, at least `height` high. It is neither saved nor listed among the node's inputs. */
export function addView(node, name, root, height) {
  // Else the canvas takes them, to drag the node or to zoom.
  for (const type of ["pointerdown", "wheel"]) root.addEventListener(type, (event) => event.stopPropagation());
  root.style.minHeight = `${height - 20}px`; // for Vue nodes; canvas nodes ask below, and take off their margins
  const widget = node.addDOMWidget(name, name, root, { serialize: false, hideInPanel: true, getMinHeight: () => height });
  widget.serialize = false;
  return widget;
}

function answer(text, ...labels) {
  const paragraph = element("p", "fovea-answer", text);
  paragraph.dataset.label = labels.filter(Boolean).join(" · ");
  return paragraph;
}

function table([heads, ...rows]) {
  const grid = element("table", "fovea-answer fovea-table");
  grid.insertRow().append(...heads.map((head) => element("th", "", head)));
  for (const row of rows) grid.insertRow().append(...row.map((cell) => element("td", "", cell)));
  return grid;
}

function finished({ text = [], marks = [], table: rows }) {
  if (rows) return [table(rows)];
  return text.map((each, index) => answer(each, text.length > 1 && `${index + 1} of ${text.length}`, marks[index]));
}

class Panel {
  constructor(node) {
    this.asked = element("div", "fovea-asked");
    this.body = element("div", "fovea-body");
    this.summary = element("span", "fovea-summary");
    this.copy = element("button", "fovea-copy", "Copy");
    this.copy.addEventListener("click", () => this.copyAnswers());
    const footer = element("div", "fovea-footer");
    footer.append(this.summary, this.copy);
    this.root = element("div", "fovea-panel");
    this.root.append(this.asked, this.body, footer);
    const [height, width] = SIZES[node.comfyClass];
    addView(node, "fovea_panel", this.root, height);
    node.setSize([Math.max(node.size[0], width), node.computeSize()[1]]);
    followNode(node, (view) => this.show(view));
    this.show({});
  }

  show({ live, output, stopped, error, old }) {
    const warnings = [...new Set(error ? [error] : output?.warnings)];
    this.answers = (live ? [live.text] : (output?.text ?? [])).join("\n\n");
    this.body.replaceChildren(
      ...(live ? [answer(live.text, live.label)] : finished(output ?? {})),
      ...warnings.map((warning) => element("p", "fovea-warning", warning)),
    );
    const state = stopped ? "Stopped" : live ? "Running" : output?.summary?.at(-1);
    this.summary.textContent = this.summary.title = [old && "From an earlier run", state].filter(Boolean).join(" · ");
    this.summary.dataset.warnings = warnings.length ? `⚠ ${warnings.length} · ` : ""; // they may be out of sight
    this.root.classList.toggle("fovea-old", Boolean(old));
    this.copy.hidden = !this.answers;
    this.copy.textContent = "Copy";
    this.body.scrollTop = live ? this.body.scrollHeight : 0;
  }

  async copyAnswers() {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(this.answers);
    } else {
      // A page that comes over plain HTTP from another machine has no clipboard object.
      const write = (event) => {
        event.clipboardData.setData("text/plain", this.answers);
        event.preventDefault();
        event.stopPropagation();
      };
      window.addEventListener("copy", write, { once: true, capture: true });
      document.execCommand("copy");
    }
    this.copy.textContent = "Copied";
  }
}

// A typed prompt replaces the preset, which is easily forgotten once the preset is changed.
function showWhatIsAsked(node, line) {
  const [preset, prompt] = ["preset", "prompt"].map((name) => node.widgets.find((widget) => widget.name === name));
  if (!preset || !prompt) return;
  const wrappers = node.constructor.nodeData.input.required.preset[1].take_prompt;
  const isWired = (name) => node.inputs.some((input) => input.name === name && input.link != null);
  const write = () => {
    const name = isWired("preset") ? "the wired preset" : `the preset ${preset.value}`;
    const typed = isWired("prompt") || String(prompt.value ?? "").trim();
    const wraps = !isWired("preset") && wrappers.includes(preset.value);
    const replaced = Boolean(typed) && !wraps && !isWired("preset");
    if (replaced) line.textContent = `In use: your prompt. Empty it to use ${name}.`;
    else if (typed) line.textContent = `In use: ${wraps ? `${name}, on your prompt` : `your prompt, or ${name} on it`}.`;
    else line.textContent = wraps ? `Type a prompt: ${name} works on it.` : `In use: ${name}.`;
    line.classList.toggle("fovea-replaced", replaced);
  };
  const hooks = [[preset, "callback"], [prompt, "callback"], [node, "onConnectionsChange"], [node, "onConfigure"]];
  for (const [owner, name] of hooks) {
    const original = owner[name];
    owner[name] = function (...details) {
      queueMicrotask(write); // some are called before the value is set
      return original?.apply(this, details);
    };
  }
  write();
}

app.registerExtension({
  name: "Fovea.panel",
  setup() {
    const href = new URL("panel.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },
  nodeCreated(node) {
    if (node.comfyClass in SIZES) showWhatIsAsked(node, new Panel(node).asked);
  },
});
