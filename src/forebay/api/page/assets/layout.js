// Where a pipeline's nodes and edges go: in layers, left to right if there is room, and otherwise top to bottom.

const NODE = { least: 128, most: 184 };
/** The gap between layers, the gap between a layer's members, and the room that an edge takes to pass through a layer. */
const [STRIDE, GAP, LANE] = [32, 12, 8];

/** `sources` lists, for each node, the earlier ones that feed it. Returns a box for each, and paths between them. */
export function layOut(sources, room, height) {
  const [layers, slots, edges] = [[], [], []];
  const add = (depth, isNode, after) => {
    const slot = { depth, isNode, after };
    (layers[depth] ??= []).push(slot);
    return slot;
  };
  for (const feeders of sources) {
    const depth = Math.max(-1, ...feeders.map((source) => slots[source].depth)) + 1;
    const routes = feeders.map((source) => {
      const route = [slots[source]];
      while (route.at(-1).depth < depth - 1) route.push(add(route.at(-1).depth + 1, false, [route.at(-1)]));
      return route;
    });
    const slot = add(depth, true, routes.map((route) => route.at(-1)));
    edges.push(...routes.map((route) => ({ to: slots.length, route: [...route, slot] })));
    slots.push(slot);
  }

  const within = (width) => Math.max(NODE.least, Math.min(NODE.most, width));
  const share = (room + STRIDE) / layers.length - STRIDE;
  const across = share >= NODE.least;
  const widest = Math.max(...layers.map((layer) => layer.length));
  const width = within(across ? share : (room + GAP) / widest - GAP);
  const [length, breadth] = across ? [width, height] : [height, width];
  const stride = across ? Math.min(3 * STRIDE, (room - layers.length * width) / (layers.length - 1)) : STRIDE;
  const size = (slot) => (slot.isNode ? breadth : LANE);
  const extent = (layer) => layer.reduce((sum, slot) => sum + size(slot) + GAP, -GAP);
  const broadest = Math.max(...layers.map(extent));
  for (const layer of layers) {
    const pull = ({ after }) => after.reduce((sum, slot) => sum + slot.middle, 0) / after.length;
    let edge = (broadest - extent(layer)) / 2;
    for (const slot of layer.sort((a, b) => pull(a) - pull(b))) {
      Object.assign(slot, { start: slot.depth * (length + stride), middle: edge + size(slot) / 2 });
      edge += size(slot) + GAP;
    }
  }

  const turn = (along, aside) => (across ? [along, aside] : [aside, along]);
  const path = ([first, ...rest]) => {
    let [d, from] = [`M${turn(first.start + length, first.middle)}`, first];
    for (const to of rest) {
      const half = to.start - stride / 2;
      d += `C${turn(half, from.middle)} ${turn(half, to.middle)} ${turn(to.start - 5, to.middle)}`;
      if (!to.isNode) d += `L${turn(to.start + length, to.middle)}`;
      from = to;
    }
    return d;
  };
  const head = ({ start, middle }) => `M${turn(start, middle)}L${turn(start - 7, middle - 4)} ${turn(start - 7, middle + 4)}Z`;
  return {
    size: turn(layers.length * (length + stride) - stride, broadest),
    boxes: slots.map(({ start, middle }) => [...turn(start, middle - breadth / 2), width, height]),
    edges: edges.map(({ to, route }) => ({ to, path: path(route), head: head(route.at(-1)) })),
  };
}
