// Where the graph's boxes and links go. dagre places them.
import { Graph, layout } from "../vendor/dagre.js";

export const CELLS_SHOWN = 2000;
const MARGIN = 24;
const POOL = { padding: 12, heading: 50, width: 176 };

// A pool is a grid with a cell for each member. The cells shrink as it grows.
export function gridOf(box) {
  const count = Math.min(box.members.length, CELLS_SHOWN);
  const cell = count > 300 ? 9 : count > 60 ? 13 : 19;
  const fewest = Math.floor((POOL.width - 2 * POOL.padding) / cell);
  // Rounded up in steps, so that a pool that gains a member seldom moves the whole drawing.
  const columns = Math.max(fewest, Math.ceil(Math.sqrt(count * 1.5) / 5) * 5);
  return { cell, columns, rows: Math.ceil(count / columns) };
}

export function sizeOf(box) {
  if (box.kind === "agent") return { width: 176, height: 56 };
  if (box.kind !== "pool") return { width: box.kind === "user" ? 64 : 120, height: 32 };
  const { cell, columns, rows } = gridOf(box);
  const width = Math.max(POOL.width, columns * cell + 2 * POOL.padding);
  return { width, height: rows * cell + POOL.heading + POOL.padding };
}

export const keyOf = (link) => JSON.stringify([link.source, link.target]);

export function arrange(boxes, links, direction) {
  const graph = new Graph();
  const gaps = { nodesep: 20, edgesep: 16, ranksep: direction === "LR" ? 60 : 48 };
  graph.setGraph({ rankdir: direction, marginx: MARGIN, marginy: MARGIN, ...gaps });
  for (const box of boxes) graph.setNode(box.id, sizeOf(box));
  // dagre puts the last link's target first, and the eldest child should be.
  for (const link of links.toReversed()) {
    const label = { width: 24, height: 16, labelpos: "c" };
    graph.setEdge(link.source, link.target, { ...label, weight: link.family ? 3 : 1 });
  }
  layout(graph);
  const places = new Map(boxes.map((box) => [box.id, graph.node(box.id)]));
  const routes = new Map();
  for (const link of links) {
    const { points, x, y } = graph.edge(link.source, link.target);
    const bends = points.slice(1, -1);
    const ends = [portOf(places.get(link.source), bends[0], direction)];
    ends.push(portOf(places.get(link.target), bends.at(-1), direction));
    // A link between neighbouring ranks needs no detour, and is clearest as one curve.
    const direct = bends.length === 1;
    const label = direct ? { x: (ends[0].x + ends[1].x) / 2, y: (ends[0].y + ends[1].y) / 2 } : { x, y };
    const path = curveThrough(direct ? ends : [ends[0], ...bends, ends[1]], direction);
    routes.set(keyOf(link), { path, ...label });
  }
  return { places, routes, width: graph.graph().width, height: graph.graph().height };
}

// The middle of the side of a box that faces a point.
function portOf({ x, y, width, height }, towards, direction) {
  if (direction === "LR") return { x: x + (Math.sign(towards.x - x) * width) / 2, y };
  return { x, y: y + (Math.sign(towards.y - y) * height) / 2 };
}

function curveThrough([first, ...rest], direction) {
  let from = first;
  const curves = rest.map((to) => {
    const [x, y] = [(from.x + to.x) / 2, (from.y + to.y) / 2];
    const handles = direction === "LR" ? [x, from.y, x, to.y] : [from.x, y, to.x, y];
    from = to;
    return `C${handles.join(" ")} ${to.x} ${to.y}`;
  });
  return `M${first.x} ${first.y}${curves.join("")}`;
}
