// A folder's captions, a page at a time: on the Review Captions node, or over the whole window.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ask, button, counted, datasetOf, row } from "./dataset.js";
import { Card } from "./gallery_card.js";
import { markTool, replaceTool, undoTool, wordsTool } from "./gallery_tools.js";
import { addView, element } from "./panel.js";
import { followNode } from "./runs.js";

const FILTERS = { all: "All files", missing: "Missing", truncated: "Truncated", failed: "Failed", redo: "Marked to redo" };
const KEYS = "Enter saves and goes on · Esc drops an edit · Alt+M marks · PgUp, PgDn turn the page";
const TYPING_PAUSE = 250;

function afterTyping(work) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(work, TYPING_PAUSE);
  };
}

/** Has every gallery on the page read its folder again, unless that would interrupt an edit. */
export function refreshGalleries() {
  for (const root of document.querySelectorAll(".fovea-gallery")) root.dispatchEvent(new Event("fovea-refresh"));
}

export function openGallery(dataset) {
  const dialog = element("dialog", "fovea-dialog");
  const close = async () => (await gallery.saveAll()) && dialog.close();
  const gallery = new Gallery(() => dataset, button("Close", "", close));
  dialog.addEventListener("cancel", (event) => {
    event.preventDefault();
    close();
  });
  dialog.addEventListener("close", () => {
    dialog.remove();
    refreshGalleries();
  });
  dialog.append(gallery.root);
  document.body.append(dialog);
  dialog.showModal();
  gallery.load();
}

class Gallery {
  constructor(source, lastButton) {
    this.source = source;
    this.cards = [];
    this.page = this.pages = this.asked = 0;
    this.search = Object.assign(element("input", ""), { type: "search", placeholder: "Search captions and names" });
    this.search.addEventListener("input", afterTyping(() => this.load(0)));
    this.filter = Object.assign(element("select", ""), { ariaLabel: "Show" });
    this.filter.append(...Object.entries(FILTERS).map(([value, label]) => new Option(label, value)));
    this.filter.addEventListener("change", () => this.load(0));
    this.tool = element("div", "");
    this.grid = element("div", "fovea-grid");
    this.status = element("span", "fovea-status");
    this.number = Object.assign(element("input", "fovea-page"), { type: "number", min: 1, ariaLabel: "Page" });
    this.number.addEventListener("change", () => this.load(Math.trunc(this.number.value) - 1));
    this.ofPages = element("span", "");
    this.previous = button("‹", "Previous page", () => this.load(this.page - 1));
    this.next = button("›", "Next page", () => this.load(this.page + 1));
    const reload = button("Reload", "Read the folder again", () => this.load());
    this.root = row(
      "fovea-gallery fovea-dataset",
      row("fovea-row", this.search, this.filter, ...this.toolButtons(), reload, lastButton),
      this.tool,
      this.grid,
      row("fovea-row", this.status, element("span", "fovea-keys", KEYS), this.previous, this.number, this.ofPages, this.next),
    );
    this.root.tabIndex = -1; // so that keys stay here after a click on no control
    this.root.addEventListener("keydown", (event) => this.onKey(event));
    this.root.addEventListener("fovea-refresh", () => {
      if (!this.cards.some((card) => card.edited || card.text === document.activeElement)) this.load();
    });
  }

  get chosen() {
    return { show: this.filter.value, search: this.search.value };
  }

  toolButtons() {
    const done = (message) => {
      this.tool.replaceChildren(element("div", "fovea-tool", message));
      this.root.focus();
      this.load();
    };
    const search = (word) => {
      this.search.value = word;
      this.load(0);
    };
    const tools = [
      ["Replace", "Find and replace in all captions", () => replaceTool(this.dataset, done)],
      ["Words", "The commonest words or tags", () => wordsTool(this.dataset, search)],
      ["Redo all", "Mark the listed files", () => markTool(this.dataset, this.chosen, this.matches, done)],
      ["Undo", "Take back the last run or edit", () => undoTool(this.dataset, done)],
    ];
    return tools.map(([label, title, make]) =>
      button(label, title, async () => {
        if (this.tool.firstChild?.dataset.name === label) return this.tool.replaceChildren();
        if (!this.dataset || !(await this.saveAll())) return;
        this.tool.replaceChildren(make());
        this.tool.firstChild.dataset.name = label;
        this.tool.querySelector("input")?.focus();
      }),
    );
  }

  /** Resolves to whether nothing is left unsaved. Else the first such caption is shown. */
  async saveAll() {
    await Promise.all(this.cards.map((card) => card.conflict || card.save()));
    const stuck = this.cards.find((card) => card.edited);
    stuck?.text.focus();
    return !stuck;
  }

  async load(page = this.page) {
    const asked = ++this.asked;
    const overtaken = async () => !(await this.saveAll()) || asked !== this.asked;
    if (await overtaken()) return false;
    let listing, dataset;
    try {
      dataset = this.source();
      listing = await ask("page", dataset, { page, ...this.chosen });
      dataset = { ...dataset, folder: listing.folder };
    } catch (error) {
      [listing, dataset] = [{ files: [], page: 0, pages: 1, problem: error.message }, undefined];
    }
    if (await overtaken()) return false;
    this.show(dataset, listing);
    return true;
  }

  show(dataset, { files, page, pages, total, missing, matches, problem }) {
    const [shownBefore, scrolled] = [this.shown, this.grid.scrollTop];
    if (JSON.stringify(dataset) !== JSON.stringify(this.dataset)) this.tool.replaceChildren();
    if (this.tool.firstChild?.dataset.name === "Redo all") this.tool.replaceChildren(); // it was for another list
    Object.assign(this, { dataset, page, pages, matches, shown: JSON.stringify([dataset, page, this.chosen]) });
    this.cards = files.map((file) => new Card(dataset, file));
    const nothing = total ? "No file matches." : "There are no images or videos here. For subfolders, turn on recursive.";
    this.grid.replaceChildren(...this.cards.map((card) => card.root));
    if (!files.length) this.grid.append(element("p", "fovea-nothing", problem ?? nothing));
    this.grid.scrollTop = this.shown === shownBefore ? scrolled : 0;
    const listed = matches === total ? "" : `${matches?.toLocaleString("en")} of `;
    const lacking = missing ? ` · ${missing.toLocaleString("en")} without a caption` : "";
    this.status.textContent = problem ? "" : `${listed}${counted(total, "file")}${lacking}`;
    this.status.title = dataset?.folder ?? "";
    Object.assign(this.number, { value: page + 1, max: pages });
    this.ofPages.textContent = `of ${pages}`;
    [this.previous.disabled, this.next.disabled] = [page === 0, page + 1 === pages];
  }

  async turn(step) {
    const page = this.page + step;
    if (page >= 0 && page < this.pages && (await this.load(page))) this.cards[0]?.text.focus();
  }

  /** Under a filter, a mended file leaves the list, and those of the next page move up. */
  async goOnFrom(card) {
    const following = this.cards[this.cards.indexOf(card) + 1];
    if (following) return following.text.focus();
    const seen = new Set(this.cards.map(({ file }) => file.file));
    if (this.page + 1 === this.pages || !(await this.load())) return;
    const unseen = this.cards.find(({ file }) => !seen.has(file.file));
    if (unseen) unseen.text.focus();
    else this.turn(1);
  }

  onKey(event) {
    event.stopPropagation(); // else ComfyUI queues the workflow, or deletes the node
    const card = this.cards.find(({ text }) => text === event.target);
    const action = !event.isComposing && this.actionOf(event, card);
    if (!action) return;
    event.preventDefault();
    action();
  }

  actionOf({ key, code, altKey, shiftKey, ctrlKey, metaKey }, card) {
    if (key === "PageDown" || key === "PageUp") return () => this.turn(key === "PageDown" ? 1 : -1);
    if (!card) return undefined;
    if (key === "Enter" && !shiftKey) return async () => (await card.save()) && this.goOnFrom(card);
    if (key === "s" && (ctrlKey || metaKey)) return () => card.save();
    if (key === "Escape" && card.edited) return () => card.take(card.file);
    if (code === "KeyM" && altKey && !ctrlKey) return () => card.mark();
    return undefined;
  }
}

function addGallery(node) {
  let ran;
  const enlarge = async () => gallery.dataset && (await gallery.saveAll()) && openGallery(gallery.dataset);
  const gallery = new Gallery(() => datasetOf(node, ran), button("Enlarge", "Fill the window", enlarge));
  addView(node, "fovea_gallery", gallery.root, 420);
  node.setSize([900, 700]);
  const reload = afterTyping(() => node.graph && gallery.load(0));
  const inputs = node.widgets.filter(({ name }) => ["folder", "extension", "recursive"].includes(name));
  for (const [owner, name] of [...inputs.map((widget) => [widget, "callback"]), [node, "onConnectionsChange"]]) {
    const original = owner[name];
    owner[name] = function (...details) {
      reload();
      return original?.apply(this, details);
    };
  }
  followNode(node, ({ output }) => {
    const dataset = output?.dataset?.at(-1);
    if (!dataset || JSON.stringify(dataset) === JSON.stringify(ran)) return;
    ran = dataset;
    if (node.inputs.some((input) => input.link != null)) reload();
  });
  reload(); // by then a saved workflow has set the values
}

app.registerExtension({
  name: "Fovea.gallery",
  setup() {
    for (const type of ["execution_success", "execution_error", "execution_interrupted"]) {
      api.addEventListener(type, refreshGalleries);
    }
  },
  nodeCreated(node) {
    if (node.comfyClass === "FoveaReviewCaptions") addGallery(node);
  },
});
