"use strict";
// The address holds all of the state, so every view and node has a link. Data only ever becomes text nodes.
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const SVG = new Set(["svg", "g", "rect", "path", "text"]);
const all = selector => [...document.querySelectorAll(selector)];
const scrolls = new Map();
let zoom = 1, shownKey, drag;

function make(tag, attributes, ...children) {
  const inSvg = SVG.has(tag) || tag === "svg:a";
  const element = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", "")) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value !== false) element.setAttribute(name, value);
  element.append(...children.flat().filter(child => child !== null && child !== undefined && child !== false));
  return element;
}
const address = place => "#" + new URLSearchParams(place);
const link = (place, current, ...text) => make("a", {href: address(place), "aria-current": current && "true"}, ...text);
const code = value => make("code", {}, typeof value === "string" ? value : JSON.stringify(value, null, 1).replace(/(?<=[[{])\n *|\n *(?=[\]}])/g, "").replace(/\n */g, " "));
// A long name may wrap after its separators, and nowhere else.
const wrappable = text => text.split(/(?<=[_./(])/).flatMap(part => [part, make("wbr", {})]);
const figure = text => make("span", {class: "figure"}, text);
const total = rows => rows.reduce((sum, row) => sum + row.count, 0);
const secondsInAll = Object.values(data.seconds).reduce((sum, each) => sum + each, 0);
const count = (n, one, many = one + "s") => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;
const bytes = n => n >= 2 ** 20 ? `${(n / 2 ** 20).toFixed(1)} MiB` : `${Math.ceil(n / 1024)} KiB`;
const table = (name, heads, rows) => make("table", {}, make("tr", {}, heads.map(head => make("th", {}, head))),
  rows.map((cells, i) => make("tr", {"data-row": `${name}.${i}`}, cells.map((cell, j) => make("td", {"data-head": heads[j]}, cell)))));
const cards = element => (element.classList.add("cards"), element);

function state() {
  const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const layer = data.layers[+given.layer] ? +given.layer : 0;
  const pass = data.layers[layer]?.passes[+given.pass] ? +given.pass : 0;
  const view = Object.hasOwn(VIEWS, given.view) ? given.view : Object.keys(VIEWS)[0];
  return {...given, view, layer, pass, side: ["after", "removed"].includes(given.side) ? given.side : "before"};
}

// One side's nodes by name. A getitem is not drawn, so its name leads to the node that it takes a result from.
function drawnNodes(shown, side) {
  const nodes = new Map();
  for (const node of (shown[side] ?? shown.before).nodes.map(i => shown.nodes[i]))
    nodes.set(node.name, node.op === "getitem" ? nodes.get(node.inputs[0]) ?? node : node);
  return nodes;
}

// The nodes on a miss's line, but not where that same rule fused. Those that launch something stand for the rest.
function nodesOf({source, rule, pieces}) {
  const found = data.layers.flatMap((shown, layer) => ["before", "after"].flatMap(side => {
    if (!pieces.some(piece => piece === null || shown.pieces.includes(piece))) return [];
    const drawn = drawnNodes(shown, side);
    return shown[side].nodes.map(i => shown.nodes[i])
      .filter(node => source && node.source === source && shown[side].fusions[node.name]?.[1] !== rule)
      .map(node => ({layer, side, node: drawn.get(node.name)}));
  }));
  return found.some(({node}) => node.launches) ? found.filter(({node}) => node.launches) : found;
}

// The nodes that the view lists, each with its place.
function listed({view, layer, pass, side}) {
  const shown = data.layers[layer];
  if (!shown || !["graph", "passes"].includes(view)) return [];
  const rows = view === "graph" ? (shown[side] ?? shown.before).nodes.map(i => [" ", i]) : shown.passes[pass]?.rows ?? [];
  const picture = view === "graph" && (shown[side] ?? shown.before).drawing;
  const isShown = node => view !== "graph" || (picture ? picture.nodes.some(([name]) => name === node.name) : node.op !== "getitem");
  return rows.filter(([, i]) => isShown(shown.nodes[i])).map(([sign, i]) => {
    const node = shown.nodes[i];
    const where = view === "graph" ? {side} : {pass, side: sign === "-" ? "removed" : "after"};
    return {sign, node, place: {view, layer, ...where, node: node.name}};
  });
}

// The segments that were compiled at capture are numbered after torch.compile's pieces.
const isFromCapture = pieces => data.segments > 0 && pieces[0] >= data.pieces;
function layerTitle(layer) {
  const {part, names, tokens} = layer, ranges = new Set(data.layers.map(each => String(each.tokens)));
  const alike = data.layers.filter(each => each.part === part && String(each.tokens) === String(tokens));
  return part + (alike.length > 1 ? ` (${alike.indexOf(layer) + 1})` : "") + (names.length > 1 ? ` x ${names.length}` : "")
    + (ranges.size > 1 && tokens ? `, ${[...new Set(tokens)].join(" to ")} ${tokens[1] === 1 ? "token" : "tokens"}` : "");
}
function layerCaption({names, spans, pieces}) {
  const where = isFromCapture(pieces) ? "It was compiled as its graph was captured. "
    : spans.length === 2 ? `It has the end of ${spans[0]}, after its attention, and the start of ${spans[1]}. ` : "";
  const others = names.length > 2 ? `${names.length - 1} more, from ${names[1]} to ${names.at(-1)}` : names[1];
  return `This is ${names[0]}. ${where}${others ? `The same code runs as ${others}.` : ""}`;
}
const layerBar = ({view, layer}, ...more) => make("div", {class: "bar"},
  make("div", {class: "layers"}, data.layers.map((each, i) => link({view, layer: i}, i === layer, layerTitle(each)))), more);
const nothingCompiled = () => make("p", {}, "Nothing was compiled. Settings and Misses say why.");

function drawing(layer, side) {
  const shown = data.layers[layer], picture = shown[side].drawing;
  if (!picture) return make("p", {}, `More than ${data.most_nodes} nodes are too many to draw. Passes lists them.`);
  const nodes = drawnNodes(shown, side), missed = new Set(data.misses.flatMap(nodesOf).filter(each => each.layer === layer && each.side === side).map(each => each.node));
  const [width, height] = picture.size.map(n => n + 16);
  return make("svg", {viewBox: `-8 -8 ${width} ${height}`, "data-width": width, "data-side": side},
    picture.regions.map(([id, rule, x, y, w, h]) => make("g", {class: "region", "data-fusion": id},
      make("rect", {x, y, width: w, height: h, rx: 6}), make("text", {x: x + 6, y: y + 10}, rule))),
    picture.edges.map(([from, to, [start, ...rest]]) => make("path", {d: `M${start}C${rest.join(" ")}`, "data-from": from, "data-to": to})),
    picture.nodes.map(([name, label, x, y, w]) => {
      const node = nodes.get(name);
      return make("svg:a", {href: address({view: "graph", layer, side, node: name}), class: `node ${missed.has(node) ? "missed" : node.launches ? "" : "free"}`},
        make("rect", {x: x - w / 2, y: y - 11, width: w, height: 22, rx: node.op === "input" ? 11 : 3}), make("text", {x, y}, label));
    }));
}

function graphView(at) {
  if (!data.layers.length) return [nothingCompiled()];
  const pane = (side, title) => make("section", {},
    make("h2", {}, `${title}: ${count(data.layers[at.layer][side].launches, "launch", "launches")}`),
    make("div", {class: "canvas"}, drawing(at.layer, side)));
  const button = (text, title, action) => {
    const element = make("button", {title, "aria-label": title}, text);
    element.addEventListener("click", action);
    return element;
  };
  const zooming = make("span", {class: "zoom"}, button("−", "Zoom out", ZOOMS["-"]), button("+", "Zoom in", ZOOMS["+"]), button("Reset", "Reset the zoom", ZOOMS[0]));
  return [layerBar(at, zooming), make("div", {class: "panes"}, pane("before", "Before"), pane("after", "After")),
    make("p", {}, layerCaption(data.layers[at.layer])),
    make("p", {id: "legend"}, "Green regions are fused. Red nodes are on a line with a miss. Pale nodes launch nothing. Drag to move a graph.")];
}

function passesView(at) {
  if (!data.layers.length) return [nothingCompiled()];
  const passes = data.layers[at.layer].passes, rows = listed(at), parts = [];
  if (!passes.length) return [layerBar(at), make("p", {}, "No pass changed this layer.")];
  rows.forEach(({sign, node, place}, i) => {
    const row = make("a", {href: address(place), class: {"+": "added", "-": "removed", " ": ""}[sign]}, `${sign}  ${node.text}`);
    if (rows.slice(Math.max(i - 2, 0), i + 3).some(near => near.sign !== " ")) return parts.push(row);
    if (!Array.isArray(parts.at(-1))) parts.push([]);
    parts.at(-1).push(row);
  });
  const folded = part => Array.isArray(part) ? make("details", {}, make("summary", {}, count(part.length, "unchanged node")), part) : part;
  return [layerBar(at),
    make("div", {class: "bar"}, passes.map((pass, i) => link({view: "passes", layer: at.layer, pass: i}, i === at.pass, pass.name))),
    make("div", {class: "diff"}, parts.map(folded))];
}

function sourceOf(miss) {
  const [first] = nodesOf(miss);
  if (!first) return miss.source ?? "";
  return [link({view: "graph", ...first, node: first.node.name}, false, miss.source), make("pre", {}, wrappable(data.sources[miss.source]?.[1] ?? ""))];
}

const rounded = (n, digits) => Number(n.toPrecision(digits)).toLocaleString("en");
const estimate = (n, ends, unit, digits = 2) => figure(`${rounded(n, digits)} ${unit} (${ends.map(end => rounded(end, digits)).join(" to ")})`);
const isPriced = data.misses.some(miss => miss.cost_us !== null);
const price = ({cost_us}) => isPriced ? [cost_us === null ? figure("not known") : estimate(cost_us, data.price_range.map(times => times * cost_us), "µs")] : [];
const [kept, fused] = [true, false].map(is => data.fusions.filter(each => each.is_kept === is));
const fusionTable = (name, rows) => table(name, ["Rule", "Times", "Kernel"], rows.map(each => [code(each.rule), each.count, code(each.kernel ?? "")]));
const leftovers = data.opaque.toSorted((a, b) => a.inside.localeCompare(b.inside) || b.count - a.count);
const missesView = () => [
  make("h2", {}, data.misses.length ? `${total(data.misses)} missed, for ${count(data.misses.length, "reason")}, the costliest first` : "Missed"),
  data.misses.length ? cards(table("miss", ["Rule", "Times", ...isPriced ? ["Estimated time lost in a decode step"] : [], "Launches lost", "Where", "Why", "What to do"],
    data.misses.map(miss => [code(miss.rule), miss.count, ...price(miss), figure(miss.cost ?? "not known"), sourceOf(miss), miss.reason, miss.advice])))
    : make("p", {}, "No rule nearly matched and then declined."),
  make("h2", {}, "Fused"),
  fused.length ? fusionTable("fused", fused) : make("p", {}, "Nothing was fused."),
  ...kept.length ? [make("h2", {}, "Kept, since the model runs each as one kernel already"), fusionTable("kept", kept)] : [],
  ...data.accepted.length ? [make("h2", {}, "Left unfused, with nothing to do about it"),
    cards(table("accepted", ["Rule", "Times", "Where", "Why"], data.accepted.map(each => [code(each.rule), each.count, each.source ?? "", each.reason])))] : [],
  ...leftovers.length ? [make("h2", {}, `${count(total(leftovers), "launch stays", "launches stay")} inside opaque ops`),
    make("p", {}, "torch.compile cannot see into these ops, such as attention and the experts. This is what they launch in one step, after fusion at capture: ",
      Object.entries(Object.groupBy(leftovers, each => each.inside)).map(([inside, rows]) => `${total(rows)} in ${inside}`).join(", "), "."),
    table("opaque", ["Inside", "Op", "Times", "Where", "Why it stays"],
      leftovers.map(each => [code(each.inside), code(each.op), each.count, each.source ?? "", each.reason]))] : []];

function stepsTable() {
  const time = (us, ends) => estimate(us / 1000, ends.map(end => end / 1000), "ms", 3);
  return data.steps.length ? [make("h2", {}, "A decode step, against vllm-ascend alone"),
    make("p", {}, "Launches are counted on the null NPU. Times are estimates, with their ranges: nothing was measured."),
    table("step", ["Batch", "Launches, stock", "Launches, ours", "Estimated time, stock", "Estimated time, ours", "Estimated saving"],
      data.steps.map(({requests, baseline, ours, saved_us, saved_range_us}) => [requests, baseline.launches, ours.launches,
        time(baseline.step_us, baseline.range_us), time(ours.step_us, ours.range_us), time(saved_us, saved_range_us)]))] : [];
}

function costsView() {
  const times = Object.entries(data.seconds).filter(([, s]) => s >= 0.005).sort((a, b) => b[1] - a[1]);
  const estimated = data.graphs.some(graph => graph.estimated);
  return [...stepsTable(),
    make("h2", {}, `Where compile time went: ${secondsInAll.toFixed(1)} s in all`),
    table("time", ["Step", "Seconds", ""], times.map(([what, s]) => [what, s.toFixed(2), make("meter", {value: s, max: times[0][1]})])),
    make("p", {}, `Cache: ${data.cache.status}${data.cache.reason ? ` (${data.cache.reason})` : ""}. ${count(data.pieces, "piece")}, ${data.distinct_pieces} distinct.`,
      data.segments ? ` ${count(data.segments, "segment was", "segments were")} compiled at capture.` : ""),
    make("h2", {}, estimated ? "Graphs that would be captured" : "Captured graphs"),
    make("p", {}, estimated ? "Estimated from the compiled pieces, without attention. A live server's dump has the measured figures."
      : `The graphs share a pool of ${bytes(data.memory.pool)}.`),
    make("p", {}, `Live activations in the largest piece peak at ${bytes(data.memory.before)} before planning, and ${bytes(data.memory.after)} after.`),
    data.graphs.length ? table("graph", ["Mode", "Model", "Tokens", "Graphs", "Launches and prefetches", "Memory without reuse"],
      data.graphs.map(each => [each.mode, each.model, each.tokens ?? "", each.count, each.launches, figure(bytes(each.bytes_without_reuse))]))
      : make("p", {}, "None.")];
}

const settings = data.settings.toSorted((a, b) => !a.reason - !b.reason);
const settingsView = () => [table("setting", ["Setting", "Requested", "Effective", "Why"],
  settings.map(each => [code(each.name), each.requested === null ? "" : code(each.requested), code(each.effective), each.reason ?? ""]))];

const KINDS = {matmul: 0, "int8 matmul": 0, experts: 1, attention: 2, collectives: 3, prefetch: 5, call: 6, "waiting for the CPU": 6, "streams and L2": 6};
const colour = kind => `kind-${KINDS[kind] ?? 4}`;
const shortName = name => name.replace(/^triton:|_[0-9a-f]{8}$/g, "").replace("aclrtCmoAsync", "prefetch");
const isKernel = bar => !["call", "prefetch"].includes(bar.kind);
const endOf = ({bars}) => Math.max(0, ...bars.map(bar => bar.start + bar.us));
const otherBars = (side, bar) => (bar.others ?? []).map(i => data.timelines[1 - side].bars[i]);
const isChanged = (side, bar) => bar.others && bar.kind !== "call" && otherBars(side, bar).map(each => each.name).join() !== bar.name;
const barLink = (side, i, ...text) => link({view: "step", timeline: side, bar: i}, false, ...text);

function lanes(timeline, side, longest) {
  const names = [...new Set([...timeline.bars.map(bar => bar.lane).filter(lane => lane !== "CPU").sort(), "CPU"])];
  const drawn = (bar, i) => make("a", {
    href: address({view: "step", timeline: side, bar: i}), title: `${bar.name}, ${bar.us} µs`,
    class: `launch ${colour(bar.kind)}${isChanged(side, bar) ? " changed" : ""}`,
    style: `left: ${100 * bar.start / longest}%; width: ${100 * bar.us / longest}%`}, bar.us > longest / 25 ? shortName(bar.name) : "");
  return make("section", {class: "timeline"},
    make("h2", {}, `${timeline.title}: ${count(timeline.bars.filter(isKernel).length, "launch", "launches")} in ${rounded(endOf(timeline), 3)} µs`),
    names.map(name => make("div", {class: "lane"}, make("span", {}, name),
      make("div", {}, timeline.bars.map((bar, i) => bar.lane === name && drawn(bar, i))))));
}

function kindsTable() {
  const sides = data.timelines, kinds = [...new Set(sides.flatMap(side => Object.keys(side.kinds)))];
  const most = Math.max(...sides.flatMap(side => Object.values(side.kinds).map(part => part.us)));
  const sum = side => Object.values(side.kinds).reduce((us, part) => us + part.us, 0);
  const cells = (kind, {us, launches} = {us: 0}) => [figure((us / 1000).toFixed(2)), launches ? launches.toLocaleString("en") : "",
    make("div", {class: `share ${colour(kind)}`, style: `width: ${Math.max(100 * us / most, 0)}px`})];
  return table("kind", ["Kernels", ...sides.flatMap(side => [`${sides.length > 1 ? side.title + ", " : ""}ms`, "Launches", ""])],
    [["All", ...sides.flatMap(side => [figure((sum(side) / 1000).toFixed(2)), "", ""])],
      ...kinds.map(kind => [kind, ...sides.flatMap(side => cells(kind, side.kinds[kind]))])]);
}

function stepView() {
  const longest = Math.max(...data.timelines.map(endOf)) || 1, [first] = data.timelines, isPair = data.timelines.length > 1;
  const which = first.layer === null ? "The layer that repeats," : `Layer ${first.layer}, which is of the commonest kind,`;
  const key = {matmul: "matmuls", experts: "experts", attention: "attention", collectives: "collectives", small: "small kernels", prefetch: "prefetches"};
  return [make("p", {}, `${which} ${first.is_measured ? "as the profiler measured it." : "in a decode step. Times are estimates: nothing was measured."} `,
      isPair ? "Underlined launches differ between the two. " : "", "Click one for more. ",
      data.layers.length > 0 && link({view: "misses"}, false, `What is left: ${count(total(data.misses), "miss", "misses")}.`)),
    ...data.timelines.map((timeline, side) => lanes(timeline, side, longest)),
    make("p", {class: "key"}, Object.entries(key).map(([kind, name]) => make("span", {}, make("i", {class: colour(kind)}), name))),
    make("h2", {}, "Where a whole step's time goes"), kindsTable()];
}

function launchDetails(side, bar) {
  const others = (bar.others ?? []).map(i => barLink(1 - side, i, code(data.timelines[1 - side].bars[i].name)));
  const none = side ? (bar.kind === "prefetch" ? "It brings a later matmul's weight into the L2 cache." : "It is new.") : "It is gone.";
  const fate = !isChanged(side, bar) ? "It is the same in both." : !others.length ? none : side ? "It takes the place of:" : "These run in its place:";
  return [make("h2", {}, make("code", {}, wrappable(bar.name))), make("dl", {},
    item(data.timelines[side].is_measured ? "Measured time" : "Estimated time", `${bar.us} µs, from ${bar.start} µs`),
    item("Kind", bar.kind === "call" ? "the CPU's" : bar.kind, bar.is_replayed === null ? "" : bar.is_replayed ? ", in a graph" : ", outside any graph"),
    bar.shapes ? item("Shapes", code(bar.shapes)) : [],
    item("Source", (bar.lines?.length ? bar.lines : [bar.source].filter(Boolean)).map(line =>
      make("div", {}, wrappable(line), make("pre", {}, wrappable(data.sources[line]?.[1] ?? ""))))),
    bar.others && bar.kind !== "call" ? item("What became of it", fate, isChanged(side, bar) ? others : []) : [])];
}

const isProfile = data.timelines.some(timeline => timeline.is_measured);
const VIEWS = {
  ...data.timelines.length && {step: ["Step", stepView]},
  ...!isProfile && {
    graph: ["Graph", graphView], passes: ["Passes", passesView],
    misses: [`Misses (${total(data.misses)}) and fusions (${total(fused)})`, missesView],
    costs: ["Graphs and time", costsView], settings: ["Settings", settingsView],
  },
};
const item = (title, ...content) => content.flat().length ? [make("dt", {}, title), make("dd", {}, ...content)] : [];

function details(at, rows, {node, place}) {
  const fusion = at.view === "graph" && data.layers[at.layer][place.side]?.fusions[node.name];
  const [path, text] = data.sources[node.source] ?? [];
  const shown = data.layers[at.layer], drawn = at.view === "graph" && drawnNodes(shown, place.side);
  const input = name => {
    const row = rows.findLast(each => each.node.name === (drawn ? drawn.get(name)?.name : name));
    const type = drawn ? (shown[place.side] ?? shown.before).nodes.map(i => shown.nodes[i]).find(each => each.name === name)?.type : row?.node.type;
    return row && link(row.place, false, make("code", {}, wrappable(`${name}: ${type}`)));
  };
  return [make("h2", {}, make("code", {}, wrappable(node.op))), make("dl", {},
    item("Result", code(node.type)),
    item("Inputs", node.inputs.map(input).filter(Boolean)),
    node.source ? item("Source", node.source, make("pre", {}, wrappable(text ?? "")), make("p", {}, make("code", {}, wrappable(path ?? "")))) : [],
    fusion ? item("Fused by", code(fusion[1])) : [],
    item("Missed on this line", data.misses.filter(miss => nodesOf(miss).some(each => each.layer === at.layer && each.node.source === node.source) && miss.rule !== fusion?.[1])
      .map(miss => make("div", {}, code(miss.rule), `: ${miss.reason}. `, miss.advice))),
    item("Launches", node.launches), item("Node", make("pre", {}, wrappable(node.text))))];
}

function fit() {
  for (const svg of document.querySelectorAll("svg")) {
    const natural = +svg.dataset.width, room = svg.parentElement.clientWidth - 2;
    svg.setAttribute("width", zoom * Math.max(Math.min(natural, room), 0.9 * natural));
  }
}

// Each graph keeps its selected node where it is, or else the middle of what it shows.
function zoomTo(factor) {
  const middle = element => { const {x, y, width, height} = element.getBoundingClientRect(); return [x + width / 2, y + height / 2]; };
  const anchors = all("svg").map(svg => {
    const [x, y] = middle(svg.querySelector(".node.selected") ?? svg.parentElement), box = svg.getBoundingClientRect();
    return {svg, x, y, across: (x - box.x) / box.width, down: (y - box.y) / box.height};
  });
  zoom = Math.min(Math.max(factor, 0.1), 8);
  fit();
  for (const {svg, x, y, across, down} of anchors) {
    const box = svg.getBoundingClientRect();
    svg.parentElement.scrollBy(box.x + across * box.width - x, box.y + down * box.height - y);
  }
}
const ZOOMS = {"+": () => zoomTo(zoom * 1.25), "-": () => zoomTo(zoom / 1.25), 0: () => zoomTo(1)};

function pan(event) {
  if (!drag || !event.buttons) return;
  const [dx, dy] = [drag.x - event.clientX, drag.y - event.clientY];
  drag.hasMoved ||= Math.hypot(dx, dy) > 4;
  if (drag.hasMoved) drag.canvas.scrollTo(drag.left + dx, drag.top + dy);
}

// The keyboard's focus is often on a tab, from where the browser would scroll nothing.
function scrollPage(direction) {
  const selected = document.querySelector(".node.selected")?.closest(".canvas");
  const choices = [all("aside:focus-within"), all("main"), selected ? [selected] : all(".canvas, .diff")];
  const scrolled = choices.find(each => each.some(element => element.scrollHeight > element.clientHeight + 1)) ?? [];
  for (const each of scrolled) each.scrollBy(0, direction * 0.9 * each.clientHeight);
}

function rebuild(at, key) {
  const focused = document.activeElement, label = focused.closest("main .bar") && focused.textContent;
  byId("tabs").replaceChildren(...Object.entries(VIEWS).map(([view, [title]]) => link({view, layer: at.layer}, view === at.view, title)));
  scrolls.set(shownKey, byId("main").scrollTop);
  byId("main").replaceChildren(...VIEWS[at.view][1](at));
  byId("main").scrollTo(0, scrolls.get(key) ?? 0);
  document.querySelector(".layers [aria-current]")?.scrollIntoView({block: "nearest"});
  fit();
  for (const canvas of all(".canvas")) canvas.scrollTo((canvas.scrollWidth - canvas.clientWidth) / 2, 0);
  // What had the focus is gone, so its successor takes it.
  const successor = all("main .bar a").find(each => each.textContent === label) ?? document.querySelector("#tabs [aria-current]");
  if (shownKey) successor.focus({preventScroll: true});
}

function show() {
  const at = state(), key = [at.view, at.layer, at.pass].join();
  if (key !== shownKey) rebuild(at, key);
  shownKey = key;
  if (at.view === "graph" && data.layers.length) at.node = drawnNodes(data.layers[at.layer], at.side).get(at.node)?.name;
  const rows = listed(at), chosen = rows.find(row => row.node.name === at.node && row.place.side === at.side);
  const side = +at.timeline, bar = at.view === "step" && data.timelines[side]?.bars[+at.bar];
  byId("details").replaceChildren(...bar ? launchDetails(side, bar) : chosen ? details(at, rows, chosen) : []);
  const barsShown = bar ? [[side, +at.bar], ...(bar.others ?? []).map(i => [1 - side, i])] : [];
  fit();
  const fusion = chosen && at.view === "graph" && data.layers[at.layer][at.side]?.fusions[at.node]?.[0];
  const marked = [
    ...all(".launch").filter(each => barsShown.some(([timeline, bar]) => each.getAttribute("href") === address({view: "step", timeline, bar}))),
    ...all("main path").filter(edge => edge.parentNode.dataset.side === at.side && [edge.dataset.from, edge.dataset.to].includes(at.node)),
    ...all("main .region").filter(region => region.dataset.fusion === fusion),
    ...all("main tr").filter(row => at.row && row.dataset.row === at.row),
    ...all("main .node, main .diff a").filter(each => chosen && each.getAttribute("href") === address(chosen.place))];
  all(".selected").forEach(each => each.classList.remove("selected"));
  for (const each of marked) {
    each.classList.add("selected");
    each.closest("details")?.setAttribute("open", "");
    if (each.tagName !== "path") each.scrollIntoView({block: "nearest", inline: "nearest"});
  }
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const everything = [
    ...data.misses.map((miss, i) => ["miss", `${miss.rule} at ${miss.source}: ${miss.reason}. ${miss.advice}`, {view: "misses", row: `miss.${i}`}]),
    ...Object.entries({fused, kept}).flatMap(([name, rows]) => rows.map((each, i) => [name, `${each.rule} ${each.kernel ?? ""}`, {view: "misses", row: `${name}.${i}`}])),
    ...leftovers.map((each, i) => ["opaque", `${each.op} in ${each.inside} at ${each.source}: ${each.reason}`, {view: "misses", row: `opaque.${i}`}]),
    ...settings.map((each, i) => ["setting", [each.name, ...[each.effective, each.requested].map(value => value === null ? "" : code(value).textContent), each.reason].join(" "),
      {view: "settings", row: `setting.${i}`}]),
    ...data.layers.flatMap((shown, layer) => ["before", "after"].flatMap(side => listed({view: "graph", layer, side})
      .map(({node, place}) => [`${layerTitle(shown)}, ${side}`, `${node.text}  ${node.source ?? ""} ${shown[side].fusions[node.name]?.[1] ?? ""}`, place])))];
  const found = everything.filter(([, text]) => words.every(word => text.toLowerCase().includes(word)));
  byId("results").hidden = !words.length;
  byId("results").replaceChildren(...found.slice(0, 50).map(([kind, text, place]) => make("li", {}, link(place, false, make("b", {}, kind), text))),
    make("li", {}, make("p", {}, count(found.length, "match", "matches") + (found.length > 50 ? ", of which these are the first 50" : ""))));
}

function toggleTheme() {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
  history.replaceState(null, "", `?theme=${style.colorScheme}${location.hash}`);
}

// Walking the nodes leaves no trail in the browser's history.
function stepNode(step, wanted = () => true) {
  const at = state();
  if (at.view === "step") {
    const timeline = +(at.timeline ?? 0), bar = +(at.bar ?? -1) + step;
    return data.timelines[timeline]?.bars[bar] && location.replace(address({view: "step", timeline, bar}));
  }
  const rows = at.view === "graph" ? ["before", "after"].flatMap(side => listed({...at, side})) : listed(at).filter(row => row.sign !== " ");
  const here = rows.findIndex(row => row.node.name === at.node && row.place.side === at.side);
  const next = (step > 0 ? rows.slice(here + 1) : rows.slice(0, Math.max(here, 0)).reverse()).find(wanted);
  if (next) location.replace(address(next.place));
}
const isFusion = ({node, place}) => place.side === "after" && data.layers[place.layer].after.fusions[node.name];

function otherSide() {
  const at = state();
  if (at.view === "step") {
    const timeline = +(at.timeline ?? 0), bar = data.timelines[timeline]?.bars[+at.bar]?.others?.[0] ?? 0;
    return data.timelines[1 - timeline] && location.replace(address({view: "step", timeline: 1 - timeline, bar}));
  }
  const rows = listed({...at, side: at.side === "after" ? "before" : "after"}), shown = data.layers[at.layer];
  const fusion = shown?.[at.side]?.fusions[at.node]?.[0];
  const same = rows.find(({node, place}) => node.name === at.node || (fusion && shown[place.side].fusions[node.name]?.[0] === fusion));
  if (rows.length) location.replace(address((same ?? rows[0]).place));
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const at = state(), go = place => { location.hash = address(place); };
  const stepPass = step => data.layers[at.layer]?.passes[at.pass + step] && go({view: "passes", layer: at.layer, pass: at.pass + step});
  const results = [byId("search"), ...byId("results").querySelectorAll("a")], focused = results.indexOf(event.target);
  const actions = focused >= 0 ? {
    Enter: () => results[Math.max(focused, 1)]?.click(),
    ArrowDown: () => results[focused + 1]?.focus(), ArrowUp: () => results[focused - 1]?.focus(),
    Escape: () => { byId("results").hidden = true; event.target.blur(); },
  } : {
    ...Object.fromEntries(Object.keys(VIEWS).map((view, i) => [i + 1, () => go({view, layer: at.layer})])),
    "/": () => byId("search").select(), j: () => stepNode(1), k: () => stepNode(-1), f: () => stepNode(1, isFusion), s: otherSide,
    "]": () => stepPass(1), "[": () => stepPass(-1),
    ...ZOOMS, PageDown: () => scrollPage(1), PageUp: () => scrollPage(-1), t: toggleTheme,
    Escape: () => go({view: at.view, layer: at.layer, pass: at.pass}),
  };
  if (!Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]();
}

document.title = `${data.model ?? "torch.compile"} · ascend-compile`;
byId("model").textContent = data.model ?? "torch.compile";
// What we traced is not what stock launches, so the headline compares with stock wherever that was counted.
const [step] = data.steps;
const launches = step ? `${step.baseline.launches} launches a step for stock, and ${step.ours.launches} for us`
  : !data.caveat && `${data.launches.before} launches as traced, and ${data.launches.after} compiled`;
byId("headline").textContent = isProfile ? data.device : [data.device, data.dtype, launches, `${total(fused)} fused`, `${total(data.misses)} missed`,
  `compiled in ${secondsInAll.toFixed(1)} s`].filter(Boolean).join(" · ");
byId("caveat").textContent = data.caveat ?? "";
byId("finder").hidden = isProfile;
const theme = new URLSearchParams(location.search).get("theme");
if (["light", "dark"].includes(theme)) document.documentElement.style.colorScheme = theme;
byId("theme").addEventListener("click", toggleTheme);
byId("search").addEventListener("input", search);
addEventListener("pointerdown", ({target, clientX: x, clientY: y, pointerType}) => {
  const canvas = pointerType === "mouse" && target.closest("svg")?.parentElement;
  drag = canvas && {canvas, x, y, left: canvas.scrollLeft, top: canvas.scrollTop};
});
addEventListener("pointermove", pan);
addEventListener("dragstart", event => drag && event.preventDefault());
addEventListener("click", event => {
  if (drag?.hasMoved) event.preventDefault();  // a drag that ends on a node does not select it
  drag = null;
  if (event.target === byId("search")) return search();
  byId("results").hidden = true;
  byId("search").blur();
});
addEventListener("keydown", onKey);
addEventListener("hashchange", show);
addEventListener("resize", fit);
show();
