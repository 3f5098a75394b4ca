// One file in the gallery, with its caption to edit. Captions and names only ever become text, never markup.
import { ask, button, row, thumbnail } from "./dataset.js";
import { element } from "./panel.js";

const unsaved = new Set();
window.addEventListener("beforeunload", () => unsaved.forEach((card) => card.save(true)));

export class Card {
  constructor(dataset, file) {
    this.dataset = dataset; // its own, so that a late save never goes to a folder that was chosen since
    this.work = Promise.resolve();
    this.picture = button("", "Show larger or smaller", () => this.enlarge());
    this.picture.className = "fovea-picture";
    this.picture.append(thumbnail(dataset, file.file));
    this.name = Object.assign(element("span", "fovea-name", file.file), { title: file.file });
    this.badge = element("span", "fovea-badge");
    this.redo = button("Redo", "Have the next run caption this file again (Alt+M)", () => this.mark());
    this.picture.tabIndex = this.redo.tabIndex = -1; // Tab goes from caption to caption
    this.text = Object.assign(element("textarea", ""), { placeholder: "No caption", dir: "auto" });
    this.text.setAttribute("aria-label", `Caption of ${file.file}`);
    this.text.addEventListener("input", () => this.show());
    this.text.addEventListener("blur", () => this.conflict || this.save());
    this.message = element("div", "fovea-message");
    const head = row("fovea-row", this.name, this.badge, this.redo);
    this.root = row("fovea-card", this.picture, row("fovea-words", head, this.text, this.message));
    this.take(file);
  }

  get edited() {
    return this.text.value.trim() !== this.file.text.trim();
  }

  take(file) {
    this.file = file;
    this.text.value = file.text;
    this.conflict = false;
    this.show();
  }

  show(...trouble) {
    const { text, truncated, failed, problem, redo, video } = this.file;
    if (this.edited) unsaved.add(this);
    else unsaved.delete(this);
    const state = failed ? "failed" : problem ? "unreadable" : truncated ? "truncated" : text ? "" : "missing";
    this.badge.textContent = this.edited ? "not saved" : state || (this.saved ? "saved" : video ? "video" : "");
    this.badge.classList.toggle("fovea-amiss", this.edited || Boolean(state));
    this.redo.setAttribute("aria-pressed", redo);
    if (trouble.length || !this.conflict) this.message.replaceChildren(...(trouble.length ? trouble : [problem || failed]));
  }

  /** One request at a time, since each needs the version that the one before it left. */
  inTurn(step) {
    return (this.work = this.work.then(step).catch((error) => this.show(error.message)));
  }

  /** Resolves to whether what was typed is on the disk. */
  async save(pageIsClosing = false) {
    await this.inTurn(async () => {
      if (!this.edited) return;
      const [{ file, version }, text] = [this.file, this.text.value];
      try {
        this.file = await ask("save", this.dataset, { file, text, version }, pageIsClosing);
      } catch (error) {
        if (!error.conflict) throw error;
        return this.offerChoice(await ask("card", this.dataset, { file }));
      }
      if (this.text.value === text && this.edited) this.text.value = this.file.text;
      [this.saved, this.conflict] = [true, false];
      this.show();
    });
    return !this.edited;
  }

  offerChoice(theirs) {
    this.conflict = true;
    const keep = button("Keep mine", "The other text is kept for Undo", () => {
      [this.file, this.conflict] = [theirs, false];
      this.show();
      this.save();
    });
    const take = button("Take theirs", "Drop what you typed", () => this.take(theirs));
    const now = element("blockquote", "", theirs.text || "(no caption)");
    this.show("Not saved: the file was changed meanwhile, to:", now, row("fovea-row", keep, take));
  }

  async mark() {
    if (!(await this.save())) return;
    await this.inTurn(async () => {
      this.file.redo = (await ask("mark", this.dataset, { file: this.file.file, on: !this.file.redo })).redo;
      this.show();
    });
  }

  enlarge() {
    const large = this.root.classList.toggle("fovea-large");
    this.picture.replaceChildren(thumbnail(this.dataset, this.file.file, large ? "large" : "small"));
    this.root.scrollIntoView({ block: "nearest" });
  }
}
