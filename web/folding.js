// Vue nodes fold their advanced inputs away. Canvas nodes show them all, which pushes a node's results off the screen.
import { app } from "../../scripts/app.js";

const MOST_VUE_HEIGHT = 780;

/** Hides the advanced inputs that are at their defaults and not wired, and returns the button that shows them. */
export function foldAdvancedInputs(node) {
  // A Vue node would be stretched by the height of its folded inputs. It grows to its content by itself.
  const computeSize = node.computeSize;
  node.computeSize = function (...details) {
    const size = computeSize.apply(this, details);
    if (LiteGraph.vueNodesMode) size[1] = Math.min(size[1], MOST_VUE_HEIGHT);
    return size;
  };
  if (LiteGraph.vueNodesMode) return "";
  const toggle = Object.assign(document.createElement("button"), { type: "button" });
  const defaults = new Map(node.widgets.filter(({ options }) => options.advanced).map((widget) => [widget, widget.value]));
  const isWired = ({ name }) => node.inputs.some((input) => input.name === name && input.link != null);
  const apply = () => {
    const folded = !node.showAdvanced;
    for (const [widget, value] of defaults) widget.hidden = folded && widget.value === value && !isWired(widget);
    toggle.textContent = folded ? "More settings" : "Fewer settings";
  };
  toggle.addEventListener("click", () => {
    const spare = Math.max(node.size[1] - node.computeSize()[1], 0);
    node.showAdvanced = !node.showAdvanced;
    apply();
    node.setSize([node.size[0], node.computeSize()[1] + spare]);
    app.canvas.setDirty(true, true);
  });
  const onConfigure = node.onConfigure;
  node.onConfigure = function (...details) {
    apply();
    return onConfigure?.apply(this, details);
  };
  apply();
  return toggle;
}
