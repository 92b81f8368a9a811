// Where the graph's boxes and links go. dagre places them.
import { Graph, layout } from "../vendor/dagre.js";

export const CELLS_SHOWN = 2000;
const MARGIN = 18;
const POOL = { padding: 12, heading: 50, width: 172 };

// A pool is a grid with a cell for each member. The cells shrink as it grows.
export function gridOf(box, direction) {
  const count = Math.min(box.members.length, CELLS_SHOWN);
  const cell = count > 150 ? 9 : count > 40 ? 13 : 19;
  const fewest = Math.floor((POOL.width - 2 * POOL.padding) / cell);
  const aspect = direction === "LR" ? 4 : 0.5;
  // Rounded up in steps, so that a pool that gains a member seldom moves the whole drawing.
  const columns = Math.max(fewest, Math.ceil(Math.sqrt(count * aspect) / 5) * 5);
  return { cell, columns, rows: Math.ceil(count / columns) };
}

export function sizeOf(box, direction) {
  // Top to bottom is for narrow windows, where siblings must fit side by side.
  if (box.kind === "agent") return { width: direction === "TB" ? 116 : 172, height: 56 };
  if (box.kind !== "pool") return { width: box.kind === "user" ? 64 : 100, height: 32 };
  const { cell, columns, rows } = gridOf(box, direction);
  const width = Math.max(POOL.width, columns * cell + 2 * POOL.padding);
  return { width, height: rows * cell + POOL.heading + POOL.padding };
}

export const keyOf = (link) => JSON.stringify([link.source, link.target]);

// Just enough links to join the boxes, parenthood first. They alone decide the ranks, so that
// chatter between peers cannot string a team out.
function skeletonOf(boxes, links) {
  const parts = new Map(boxes.map((box) => [box.id, new Set([box.id])]));
  const joins = (link) => {
    const [one, other] = [parts.get(link.source), parts.get(link.target)];
    if (one === other) return false;
    for (const id of other) parts.set(id, one.add(id));
    return true;
  };
  const joining = new Set(links.toSorted((a, b) => b.family - a.family).filter(joins));
  return links.filter((link) => joining.has(link));
}

// `edges` are [from, to, how many ranks apart].
function place(boxes, edges, direction) {
  const graph = new Graph();
  const gaps = { nodesep: direction === "LR" ? 22 : 10, edgesep: 14, ranksep: 50 };
  graph.setGraph({ rankdir: direction, marginx: MARGIN, marginy: MARGIN, ...gaps });
  for (const box of boxes) graph.setNode(box.id, sizeOf(box, direction));
  // dagre puts the last edge's target first, and the eldest child should be.
  for (const [from, to, minlen] of edges.toReversed()) {
    graph.setEdge(from, to, { minlen, width: 20, height: 16, labelpos: "c" });
  }
  layout(graph);
  return graph;
}

export function arrange(boxes, links, direction) {
  const axis = direction === "LR" ? "x" : "y";
  const skeleton = skeletonOf(boxes, links);
  const draft = place(boxes, skeleton.map((link) => [link.source, link.target, 1]), direction);
  const levels = [...new Set(boxes.map((box) => draft.node(box.id)[axis]))].sort((a, b) => a - b);
  const rankOf = (id) => levels.indexOf(draft.node(id)[axis]);
  const across = links.flatMap(({ source, target }) => {
    const apart = rankOf(target) - rankOf(source);
    return apart ? [apart > 0 ? [source, target, apart] : [target, source, -apart]] : [];
  });
  const graph = across.length > skeleton.length ? place(boxes, across, direction) : draft;

  const places = new Map(boxes.map((box) => [box.id, graph.node(box.id)]));
  const routes = new Map(links.map((link) => [keyOf(link), routeOf(graph, link, direction)]));
  const reach = (each, size) => Math.max(size, ...[...routes.values()].map((r) => r[each] + 2 * MARGIN));
  const { width, height } = graph.graph();
  return { places, routes, width: reach("x", width), height: reach("y", height) };
}

// A link's path, and the place of its label.
function routeOf(graph, { source, target }, direction) {
  const [from, to] = [graph.node(source), graph.node(target)];
  const edge = graph.edge(source, target) ?? graph.edge(target, source);
  if (!edge) return arcBetween(from, to, direction);
  const bends = edge.points.slice(1, -1);
  if (!graph.hasEdge(source, target)) bends.reverse();
  const [start, end] = [portOf(from, bends[0], direction), portOf(to, bends.at(-1), direction)];
  if (bends.length > 1) {
    return { path: curveThrough([start, ...bends, end], direction), x: edge.x, y: edge.y };
  }
  // A link between neighbouring ranks needs no detour, and is clearest as one curve.
  return { path: curveThrough([start, end], direction), x: (start.x + end.x) / 2, y: (start.y + end.y) / 2 };
}

// Boxes of one rank are joined round their far side, the wider the further apart they are.
function arcBetween(from, to, direction) {
  const [start, end] = [from, to].map((box) => portOf(box, { x: Infinity, y: Infinity }, direction));
  const bulge = 10 + Math.hypot(from.x - to.x, from.y - to.y) / 3.5;
  const [x, y] = direction === "LR" ? [bulge, 0] : [0, bulge];
  return {
    path: `M${start.x} ${start.y}C${start.x + x} ${start.y + y} ${end.x + x} ${end.y + y} ${end.x} ${end.y}`,
    x: (start.x + end.x) / 2 + 0.75 * x,
    y: (start.y + end.y) / 2 + 0.75 * y,
  };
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
