// A module with its submodules in the rows below it, each as wide as its cost. A click zooms in.

const ICICLE_ROW_HEIGHT = 24;
const NARROWEST_CELL = 0.004; // of the full width; narrower cells are joined into one

/**
 * One icicle for each column, all on one scale so that forward and backward can be compared by eye.
 */
function icicles(costs, top, maxRows) {
  const fullWidth = Math.max(...Object.values(top.values));
  const colours = new Map(); // by kind of module, so that each layer's `mlp` looks the same
  for (const { name } of costs.modules.values()) {
    if (!colours.has(moduleKind(name))) colours.set(moduleKind(name), colourOf(colours.size));
  }
  return costs.columns
    .filter((column) => top.values[column] > 0)
    .map((column) => {
      const cells = new IcicleLayout(costs, column, fullWidth, maxRows).cellsOf(top);
      const rows = cells.reduce((most, cell) => Math.max(most, cell.row + 1), 0);
      return html(
        "section",
        { class: "icicle", "data-column": column },
        html(
          "h3",
          {},
          capitalised(column),
          " ",
          html("span", { class: "soft" }, costs.unit(top.values[column]))
        ),
        html(
          "div",
          { class: "cells", style: { height: `${rows * ICICLE_ROW_HEIGHT}px` } },
          cells.map((cell) => icicleCell(costs, cell, fullWidth, colours))
        )
      );
    });
}

const moduleKind = (name) => name.replace(/\.\d+$/, "");

class IcicleLayout {
  constructor(costs, column, fullWidth, maxRows) {
    Object.assign(this, { costs, column, maxRows, narrowest: fullWidth * NARROWEST_CELL });
  }

  /**
   * {name, value, href, row, left} for the module and all below it. The top cell leads back out.
   */
  cellsOf(module, row = 0, left = 0) {
    const target = row === 0 ? (module.parent ?? module) : module;
    const href = this.costs.link(target.path, target.parent ? this.column : "");
    const cells = [
      { module, name: module.name, value: module.values[this.column], href, row, left }
    ];
    if (row + 1 === this.maxRows) return cells;

    const parts = [
      ...module.children.map((child) => ({ child, value: child.values[this.column] })),
      ...this.#ownParts(module)
    ];
    const isWide = ({ value }) => value >= this.narrowest;
    for (const { child, ...part } of parts.filter(isWide)) {
      cells.push(
        ...(child ? this.cellsOf(child, row + 1, left) : [{ ...part, row: row + 1, left }])
      );
      left += part.value;
    }
    const rest = parts.filter((part) => part.value > 0 && !isWide(part));
    const value = rest.reduce((sum, part) => sum + part.value, 0);
    const zoomed = this.costs.link(module.path, this.column);
    if (value)
      cells.push({
        name: `${number(rest.length)} smaller`,
        value,
        href: zoomed,
        row: row + 1,
        left
      });
    return cells;
  }

  /** The module's own kernels or tensors. */
  #ownParts(module) {
    return module.own
      .filter((leaf) => leaf.column === this.column)
      .map(({ name, detail, value, nodes, where }) => {
        const href = nodes.length > 0 ? this.costs.linkToNode(nodes[0]) : undefined;
        return { name, value, remarks: [detail, where], href };
      });
  }
}

function icicleCell(costs, { module, name, value, remarks, href, row, left }, fullWidth, colours) {
  const fullName = module?.moduleClass
    ? `${module.path} (${module.moduleClass})`
    : module?.path || name;
  const style = {
    left: `${(100 * left) / fullWidth}%`,
    width: `${(100 * value) / fullWidth}%`,
    top: `${row * ICICLE_ROW_HEIGHT}px`,
    "--colour": module?.parent ? colours.get(moduleKind(name)) : colourOf(NO_VALUE)
  };
  const title = present([fullName, costs.unit(value), remarks]).join("\n");
  return html(
    "a",
    { class: module ? "cell" : "cell leaf", href, title, style, "data-module": module?.path },
    html("span", {}, `${name} ${costs.unit(value)}`)
  );
}
