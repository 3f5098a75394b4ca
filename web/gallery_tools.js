// The tools that work on a whole folder. Each returns its element, and calls `done(message)` once files have changed.
import { ask, button, counted, row } from "./dataset.js";
import { element } from "./panel.js";

const CONTEXT = 40; // characters around a change

/** Shows what `work` gives in `place`, or its error. */
async function fill(place, work) {
  const waiting = element("span", "", "Working…");
  place.replaceChildren(waiting);
  const parts = await work().catch((error) => [element("span", "fovea-message", error.message)]);
  if (waiting.parentNode === place) place.replaceChildren(...parts); // else a later question took its place
}

function field(label, type = "text") {
  const input = Object.assign(element("input", ""), { type, placeholder: label, ariaLabel: label });
  if (type === "text") return [input, input];
  const labelled = element("label", "fovea-row");
  labelled.append(input, label);
  return [input, labelled];
}

function difference({ caption, before, after }) {
  let [start, end] = [0, 0];
  const shorter = Math.min(before.length, after.length);
  while (start < shorter && before[start] === after[start]) start++;
  while (end < shorter - start && before.at(-1 - end) === after.at(-1 - end)) end++;
  while (start && /\w/.test(before[start - 1])) start--;
  while (end && /\w/.test(before.at(-end))) end--;
  const [head, tail] = [before.slice(0, start), before.slice(before.length - end)];
  return row(
    "fovea-difference",
    element("b", "", `${caption} `),
    head.length > CONTEXT ? `…${head.slice(-CONTEXT)}` : head,
    element("del", "", before.slice(start, before.length - end)),
    element("ins", "", after.slice(start, after.length - end)),
    tail.length > CONTEXT ? `${tail.slice(0, CONTEXT)}…` : tail,
  );
}

export function replaceTool(dataset, done) {
  const fields = {
    find: field("Find"),
    by: field("Replace with"),
    match_case: field("Match case", "checkbox"),
    whole_words: field("Whole words", "checkbox"),
  };
  const result = element("div", "fovea-result");
  const preview = () =>
    fill(result, async () => {
      const values = Object.entries(fields).map(([name, [input]]) => [name, input.type === "text" ? input.value : input.checked]);
      const wanted = Object.fromEntries(values);
      const { captions, examples, unread, token } = await ask("preview", dataset, wanted);
      const warnings = unread.map((reason) => element("div", "fovea-message", reason));
      if (!captions) return ["No caption would change.", ...warnings];
      const replace = button(`Replace in ${counted(captions, "caption")}`, "Undo takes it back", () =>
        fill(result, async () => {
          const { replaced, failed } = await ask("replace", dataset, { ...wanted, token });
          done([`Replaced in ${counted(replaced, "caption")}.`, ...failed].join("\n"));
          return [];
        }),
      );
      const shown = examples.length < captions ? `The first ${examples.length}:` : "";
      return [row("fovea-row", replace, shown), ...warnings, ...examples.map(difference)];
    });
  const form = row("fovea-row", ...Object.values(fields).map(([, shown]) => shown), button("Preview", "", preview));
  form.addEventListener("input", () => result.replaceChildren());
  form.addEventListener("keydown", ({ key, target }) => key === "Enter" && target.type === "text" && preview());
  return row("fovea-tool", form, result);
}

export function wordsTool(dataset, search) {
  const result = element("div", "fovea-result fovea-row");
  const show = (unit) => {
    for (const each of units) each.setAttribute("aria-pressed", each.textContent === unit);
    fill(result, async () => {
      const { captions, counts } = await ask("commonest", dataset, { unit });
      const chip = ([word, count]) => {
        const made = button(word, `In ${count} of ${counted(captions, "caption")}`, () => search(word));
        made.append(element("small", "", ` ${count}`));
        return made;
      };
      return counts.length ? counts.map(chip) : ["There are no captions yet."];
    });
  };
  const units = ["words", "tags"].map((unit) => button(unit, "", () => show(unit)));
  show("words");
  return row("fovea-tool", row("fovea-row", "The commonest", ...units, "and how many captions have them"), result);
}

export function markTool(dataset, chosen, matches, done) {
  const tool = element("div", "fovea-tool fovea-row");
  const set = (on) =>
    fill(tool, async () => {
      const { marked } = await ask("mark_matches", dataset, { ...chosen, on });
      done(`${on ? "Marked" : "Unmarked"} ${counted(marked, "file")}.${on ? " Run Caption Folder to redo them." : ""}`);
      return [];
    });
  const question = `Have the next run caption again the ${counted(matches, "file")} that you have listed, on all pages?`;
  tool.append(question, button("Mark them", "", () => set(true)), button("Unmark them", "", () => set(false)));
  return tool;
}

export function undoTool(dataset, done) {
  const tool = element("div", "fovea-tool fovea-row");
  const restore = (run) =>
    fill(tool, async () => {
      const { text, changed_since, failed } = await ask("restore", dataset, { run });
      done([`Undone: ${text}.`, ...changed_since.map((name) => `${name} was edited since.`), ...failed].join("\n"));
      return [];
    });
  fill(tool, async () => {
    const { run, text } = await ask("last_run", dataset);
    return [`Undo ${text}?`, button("Yes, undo", "", () => restore(run)), button("No", "", () => tool.remove())];
  });
  return tool;
}
