// On the folder node: the newest captions beside their images, and the ways to the gallery and to Undo.
import { app } from "../../scripts/app.js";
import { ask, button, datasetOf, row, thumbnail } from "./dataset.js";
import { foldAdvancedInputs } from "./folding.js";
import { openGallery, refreshGalleries } from "./gallery.js";
import { undoTool } from "./gallery_tools.js";
import { addView, element } from "./panel.js";
import { followNode } from "./runs.js";

const PAUSE = 1000; // a GPU writes captions faster than anyone reads them, and each thumbnail costs the server time
const STATES = { written: "", truncated: "truncated", failed: "failed", changed_meanwhile: "left as it is" };

class Latest {
  constructor(node) {
    this.node = node;
    this.rows = new Map();
    this.list = element("div", "fovea-latest");
    this.list.addEventListener("fovea-refresh", () => this.reread());
    this.tool = element("div", "");
    const review = button("Review captions", "Read, search and edit this folder's captions", () => this.use(openGallery));
    this.undo = button("Undo last change", "Take back the last run, edit or replacement", () => this.use((dataset) => this.askToUndo(dataset)));
    const buttons = row("fovea-row", review, this.undo, foldAdvancedInputs(node));
    addView(node, "fovea_latest", row("fovea-dataset", this.list, this.tool, buttons), 240);
    node.setSize([node.size[0], node.computeSize()[1]]);
    followNode(node, (view) => this.follow(view));
  }

  use(work) {
    this.tool.replaceChildren();
    try {
      work(datasetOf(this.node, this.ran));
    } catch (error) {
      this.tool.append(element("div", "fovea-tool", error.message));
    }
  }

  askToUndo(dataset) {
    const done = (message) => {
      this.tool.replaceChildren(element("div", "fovea-tool", message));
      refreshGalleries();
    };
    this.tool.append(undoTool(dataset, done));
  }

  follow({ live, output, stopped, old }) {
    const running = Boolean(live) && !stopped && !old;
    this.news = live?.folder ?? output?.folder?.at(-1);
    this.ran = this.news?.dataset ?? this.ran;
    this.undo.disabled = running;
    this.list.classList.toggle("fovea-faded", Boolean(old));
    if (running) this.tool.replaceChildren();
    if (!running || !this.rows.size) this.show();
    else this.timer ??= setTimeout(() => this.show(), PAUSE);
  }

  /** After an edit, a replacement or an undo. A caption that is gone leaves the list. */
  async reread() {
    const { news } = this;
    const now = async ({ file, ...before }) => {
      const { text, truncated, failed } = await ask("card", news.dataset, { file }).catch(() => ({}));
      if (failed) return [{ file, ...before }];
      return text ? [{ file, text, state: truncated ? "truncated" : "written" }] : [];
    };
    if (news) news.latest = (await Promise.all(news.latest.map(now))).flat();
    this.show();
  }

  show() {
    this.timer = clearTimeout(this.timer);
    const { dataset, latest = [] } = this.news ?? {};
    const rowOf = ({ file, text, state }) => {
      const head = row("fovea-row", element("span", "fovea-name", file), element("span", "fovea-badge fovea-amiss", STATES[state]));
      return row("fovea-card", thumbnail(dataset, file), row("fovea-words", head, element("p", "", text)));
    };
    const keyed = latest.map((each) => [JSON.stringify([dataset, each]), each]);
    this.rows = new Map(keyed.map(([key, each]) => [key, this.rows.get(key) ?? rowOf(each)]));
    this.list.replaceChildren(...this.rows.values());
  }
}

app.registerExtension({
  name: "Fovea.folder",
  nodeCreated(node) {
    if (node.comfyClass === "FoveaCaptionFolder") new Latest(node);
  },
});
