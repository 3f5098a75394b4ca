// What each node last said, kept by workflow tab. The server's events name only a node's id, which other tabs use too.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const STORAGE = "Fovea.prompts"; // so that a run is still followed after the page is reloaded
const REMEMBERED = 200;
const owners = new Map(JSON.parse(sessionStorage.getItem(STORAGE) ?? "[]")); // prompt id -> its tab and graph
const viewsByTab = new WeakMap(); // tab -> graph id -> execution id -> view
const listeners = new WeakMap();
const NOTHING = Object.freeze({});
let queueing = Promise.resolve();

const tabs = () => app.extensionManager.workflow;

/**
 * Calls `listener(view)` whenever the node has something else to show. A view may hold:
 * `live`, the last of Live.show; `output`, the node's ui; `stopped`, with its `error` if it failed;
 * and `old`, once a later run has begun. With none of them, the node has nothing to show.
 */
export function followNode(node, listener) {
  listeners.set(node, [...(listeners.get(node) ?? []), { listener }]);
}

function viewsOf(tab, graph) {
  if (!viewsByTab.has(tab)) viewsByTab.set(tab, new Map());
  const graphs = viewsByTab.get(tab);
  if (!graphs.has(graph)) graphs.set(graph, new Map());
  return graphs.get(graph);
}

function shownViews() {
  return tabs().activeWorkflow ? viewsOf(tabs().activeWorkflow, app.rootGraph.id) : new Map();
}

// Inside a subgraph, the server's id is a path such as "12:3", and the page's own is "<the subgraph's id>:3".
function nodeAt(id) {
  const path = id.split(":");
  const subgraph = app.rootGraph.subgraphs.get(path[0]);
  if (subgraph) return subgraph.getNodeById(path[1]);
  return path.reduce((outer, step) => outer?.subgraph?.getNodeById(step), { subgraph: app.rootGraph });
}

function refresh() {
  const views = new Map([...shownViews()].map(([id, view]) => [nodeAt(id), view]));
  for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()]) {
    for (const node of graph.nodes) {
      const view = views.get(node) ?? NOTHING;
      for (const follower of listeners.get(node) ?? []) {
        if (follower.view !== view) follower.listener((follower.view = view));
      }
    }
  }
}

function update(views, id, change) {
  const view = change(views.get(String(id)) ?? NOTHING);
  views.delete(String(id)); // of two uses of one subgraph, the later is shown
  views.set(String(id), view);
}

// Only to a node of the tab in view that has no view yet.
function offer(id, view) {
  const [views, node] = [shownViews(), nodeAt(id)];
  if (listeners.has(node) && ![...views.keys()].some((known) => nodeAt(known) === node)) views.set(id, view);
}

function markOld(views) {
  for (const [id, view] of views) if (view !== NOTHING) views.set(id, { ...view, old: true });
}

function listen(type, handle) {
  api.addEventListener(type, async ({ detail }) => {
    await queueing; // a short run's events come before the reply that gives its id
    const owner = owners.get(detail.prompt_id);
    const tab = owner && (owner.tab ??= tabs().getWorkflowByPath(owner.path));
    if (tab) handle(viewsOf(tab, owner.graph), detail);
    refresh();
  });
}

function recordOwners() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...details) {
    const [tab, graph] = [tabs().activeWorkflow, app.rootGraph.id];
    const reply = queuePrompt.apply(this, details);
    const recorded = reply.then(
      ({ prompt_id }) => {
        owners.set(prompt_id, { tab, path: tab.path, graph });
        const saved = [...owners].slice(-REMEMBERED).map(([id, { path, graph }]) => [id, { path, graph }]);
        sessionStorage.setItem(STORAGE, JSON.stringify(saved));
      },
      () => {
        markOld(viewsOf(tab, graph));
        refresh();
      },
    );
    queueing = Promise.allSettled([queueing, recorded]);
    return reply;
  };
}

app.registerExtension({
  name: "Fovea.runs",
  setup() {
    recordOwners();
    listen("execution_start", markOld);
    listen("execution_cached", (views, { nodes }) => {
      for (const id of nodes) if (views.get(id)?.output) update(views, id, ({ output }) => ({ output }));
    });
    listen("fovea.text", (views, live) => update(views, live.node, () => ({ live })));
    listen("executed", (views, { display_node, output }) => update(views, display_node, () => ({ output })));
    for (const type of ["execution_error", "execution_interrupted"]) {
      listen(type, (views, { node_id, exception_message }) => {
        const error = exception_message?.trim();
        update(views, node_id, ({ live, old }) => ({ live: old ? undefined : live, stopped: true, error }));
      });
    }
    // Older pages file every output under the tab in view. An empty view keeps another tab's from being taken up below.
    api.addEventListener("executed", ({ detail }) => offer(String(detail.display_node), NOTHING));
    tabs().$onAction(({ name, after }) => name === "openWorkflow" && after(refresh));
  },
  // Nodes are made anew on a change of tab, and on an undo.
  afterConfigureGraph: refresh,
  // A run that is opened from the history brings its outputs along.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) offer(id, { output });
    refresh();
  },
});
