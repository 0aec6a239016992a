// The labelling page. Names reach it only as text nodes, and the server holds the labels.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");
const LETTERS = "abcdefghijklmnopqrst";
const COLOURS = ["#3563e9", "#e8731a", "#12a182", "#c4429b", "#7b5bd6", "#b89500", "#1aa3cf", "#c22f3d", "#6f7a8c"];
const POLL_MS = 2000;
const GLANCE_MS = 500;
const GONE = "The server is gone, so nothing more can be saved. Every batch that was accepted is in the table. " +
  "Run ipumae label again, and open the address that it prints.";

const $ = (query) => document.querySelector(query);
const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const count = (n) => n.toLocaleString("en");

let state = { classes: [], labels: 0 };
let view = { kind: "batch" };
let tiles = [];
let selected = 0;
let reason = "waiting";
let busy = false;
let hasWork = false;
let shownAt = 0;
let scoredAt = null;
let scoring = false;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function address(path, query = {}) {
  return `${path}?${new URLSearchParams({ ...query, token: TOKEN })}`;
}

function say(text, isMild = false) {
  Object.assign($("#alert"), { textContent: text, hidden: !text, className: isMild ? "mild" : "" });
}

async function call(path, query, body) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path, query), post).catch(() => null);
  if (!response || response.status === 403) throw new Error(GONE);
  const answer = await response.json();
  if (!response.ok) throw new Error(`Not saved: ${answer.error}`);
  if (answer.classes) adopt(answer);
  return answer;
}

// One action at a time, so that a second Enter cannot accept a batch that was never seen.
async function act(work) {
  if (busy) return;
  busy = true;
  $("#grid").classList.add("busy");
  say("");
  try {
    await work();
  } catch (error) {
    say(error.message);
  }
  busy = false;
  $("#grid").classList.remove("busy");
  drawTiles();
}

function adopt(next) {
  if (next.version < state.version) return;
  if (next.restored > state.restored) {
    say(`The table was saved without your last ${next.restored - state.restored} labels, so they were put back. ` +
      "To take a batch back, use Undo.", true);
  }
  const hasChanged = !same(next.classes, state.classes);
  state = next;
  if (hasChanged) drawClasses();
  $("#saved").textContent = `${count(state.labels)} labels saved`;
  $("#undo").disabled = !state.can_undo;
  $("#none").hidden = !state.several;
  $("#computing").hidden = state.computed === state.images;
  Object.assign($("#computing progress"), { max: state.images, value: state.computed });
  $("#computing p").textContent = `${count(state.computed)} of ${count(state.images)}. You need not wait.`;
  updateScore();
}

// Views

async function load(next) {
  const answer = await call(next.kind, { name: next.name ?? "", start: next.start ?? 0 });
  if (next.start && !answer.tiles.length) return load({ kind: "batch" });
  view = next;
  reason = answer.reason ?? view.kind;
  show(answer.tiles.map((tile, n) => ({ ...tile, other: answer.others?.[n] })));
}

function show(next, isWork = false) {
  hasWork = isWork;
  shownAt = performance.now();
  tiles = next.map((tile) => ({ first: tile.label, ...tile }));
  selected = 0;
  $("#large").close();
  $("#grid").replaceChildren(...tiles.map((tile, n) => element(
    "figure",
    { title: tile.name, onclick: () => select(n), ondblclick: enlarge },
    element("img", { src: address(`image/${tile.id}`), alt: `${tile.name} cannot be shown` }),
    element("kbd", {}, LETTERS[n].toUpperCase()),
    element("figcaption"),
  )));
  scrollTo(0, 0);
}

function hint() {
  if (!tiles.length) return "";
  if (!state.classes.length) return "First add your classes: type a name in the box above, and press Enter.";
  const how = `press its letter or click it, then ${state.several ? "switch its classes on or off" : "choose its class"}.`;
  if (view.kind === "doubted") return `The model doubts these labels. A hard image looks like a wrong one. To change one, ${how}`;
  if (view.kind === "class") return `Going back over “${view.name}”. To change an image, ${how}`;
  if (tiles.some((tile) => tile.first)) return `Accept the batch when every label is right. To correct an image, ${how}`;
  return "Press a class's number, or click it, for each image in turn. The next batch will come with suggestions.";
}

const EMPTY = {
  waiting: "Looking at the first images…",
  done: "No image is left to label. Run the fit command.",
  copies: "Only near copies of labelled images are left. Run the fit command.",
  doubted: "The model doubts none of the labels.",
  class: "No image has this class yet.",
};

function caption(tile) {
  return tile.label ? tile.label.join(", ") || "No class" : tile.isSkipped ? "Skipped" : "No label yet";
}

function colourOf(name) {
  return COLOURS[state.classes.findIndex((each) => each.name === name) % COLOURS.length] ?? "#888";
}

function drawTiles() {
  tiles.forEach((tile, n) => {
    const figure = $("#grid").children[n];
    const text = figure.lastChild;
    figure.classList.toggle("selected", n === selected);
    figure.classList.toggle("skipped", !!tile.isSkipped);
    figure.classList.toggle("changed", !same(tile.label, tile.first));
    text.className = tile.label ? "answer" : "";
    text.style.setProperty("--class", colourOf(tile.label?.[0]));
    text.replaceChildren(element("bdi", {}, caption(tile)));
    if (tile.other) text.append(element("small", {}, `Looks like ${tile.other.join(", ") || "no class"}`));
  });
  const answers = tiles.filter((tile) => tile.label).length;
  $("#accept span").textContent = answers < tiles.length && answers ? `Accept ${answers} of ${tiles.length}` : "Accept";
  $("#accept").disabled = !tiles.some((tile) => tile.label || tile.isSkipped);
  $("#show-next").classList.toggle("current", view.kind === "batch");
  $("#show-doubted").classList.toggle("current", view.kind === "doubted");
  $("#hint").textContent = hint();
  $("#empty").hidden = tiles.length > 0;
  $("#empty p").textContent = EMPTY[reason] ?? "";
  $("#copies").hidden = reason !== "copies";
  if ($("#large").open) drawLarge();
  sessionStorage.setItem("draft", JSON.stringify({ token: TOKEN, version: state.version, view, tiles, hasWork }));
}

function drawLarge() {
  const tile = tiles[selected];
  const source = address(`image/${tile.id}`, { large: 1 });
  if ($("#large img").getAttribute("src") !== source) $("#large img").src = source;
  $("#large p").replaceChildren(element("b", {}, caption(tile)), " · ", element("bdi", {}, tile.name));
}

function drawClasses() {
  const most = Math.max(1, ...state.classes.map((each) => each.count));
  const coloured = (node, each) => {
    node.style.setProperty("--class", colourOf(each.name));
    node.style.setProperty("--share", `${100 * each.count / most}%`);
    return node;
  };
  $("#chips").replaceChildren(...state.classes.map((each, n) => coloured(element(
    "button", { title: each.name, onclick: () => assign(each.name) },
    element("kbd", {}, n < 9 ? n + 1 : ""), " ", element("bdi", {}, each.name),
  ), each)));
  $("#names").replaceChildren(...state.classes.map((each) => element("option", { value: each.name })));
  $("#classes").replaceChildren(...state.classes.map((each) => coloured(element(
    "div", {},
    element("button", { onclick: () => revisit(each.name) }, element("bdi", {}, each.name), element("b", {}, count(each.count))),
    element("button", { onclick: () => rename(each.name) }, "Rename"),
  ), each)));
}

// The score

async function updateScore() {
  // While features arrive, it follows them only as they double.
  const at = `${state.version} ${state.computed === state.images || Math.floor(Math.log2(1 + state.computed))}`;
  if (scoring || busy || at === scoredAt) return;
  scoring = true;
  const found = await call("progress").catch(() => null);
  scoring = false;
  if (!found) return;
  scoredAt = at;
  drawScore(found);
}

function drawScore({ curve, metric, images, lead, needs }) {
  $("#curve").replaceChildren();
  if (!curve) {
    $("#score").textContent = `Some images in each batch are picked at random, to score the model fairly. The score appears once ${needs} of them have a label.`;
    $("#advice").textContent = "";
    return;
  }
  const last = curve.at(-1);
  const [low, high] = last.interval.map(Math.round);
  $("#score").replaceChildren(
    element("b", {}, `${Math.round(last.score)}%`),
    `${metric === "map" ? "mean average precision" : "accuracy"}, and likely between ${low} and ${high}. ` +
    `That rests on the ${count(images)} images that were picked at random.`,
  );
  $("#advice").textContent =
    lead > 1 ? "More labels still help: the model is better than it was with half of them." :
    images < 50 ? "It is too early to tell whether more labels help." :
    "The later half of the labels brought no clear gain. More will still narrow the interval.";
  if (curve.length > 1) drawCurve(curve);
}

function drawCurve(curve) {
  const least = Math.min(95, ...curve.map((point) => point.interval[0]));
  const x = (point) => 18 + 224 * (point.labels - curve[0].labels) / (curve.at(-1).labels - curve[0].labels);
  const y = (score) => 92 - 76 * (score - least) / (100 - least);
  const add = (tag, attributes, text = "") => {
    const node = document.createElementNS($("#curve").namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
    $("#curve").append(node);
  };
  const edge = (end) => curve.map((point) => `${x(point)},${y(point.interval[end])}`);
  add("polygon", { class: "band", points: [...edge(0), ...edge(1).reverse()].join(" ") });
  add("polyline", { class: "line", points: curve.map((point) => `${x(point)},${y(point.score)}`).join(" ") });
  curve.forEach((point, n) => {
    add("text", { x: x(point), y: y(point.score) - 6 }, `${Math.round(point.score)}%`);
    add("text", { x: x(point) + (n ? 0 : 8), y: 106 }, count(point.labels) + (n ? "" : " labels"));
  });
}

// Actions

function select(place) {
  if (!tiles[place]) return;
  selected = place;
  $("#grid").children[place].scrollIntoView({ block: "nearest" });
  drawTiles();
}

function answer(label, movesOn) {
  if (busy || !tiles.length) return;
  hasWork = true;
  Object.assign(tiles[selected], { label, isSkipped: !label });
  select(Math.min(selected + movesOn, tiles.length - 1));
}

function assign(name) {
  const names = tiles[selected]?.label ?? [];
  if (!state.several) answer([name], true);
  else answer(names.includes(name) ? names.filter((each) => each !== name) : [...names, name], false);
}

function enlarge() {
  if ($("#large").open || !tiles.length) return $("#large").close();
  drawLarge();
  $("#large").showModal();
}

function accept() {
  // The second half of a double press would accept suggestions that nobody has looked at.
  if ($("#accept").disabled || (!hasWork && performance.now() < shownAt + GLANCE_MS)) return;
  act(async () => {
    // An image that was neither labelled nor skipped may come again.
    const { refused } = await call("accept", {}, { tiles: tiles.filter((tile) => tile.label || tile.isSkipped) });
    if (refused) say(`${refused} of those images had been labelled elsewhere since, and keep that label.`, true);
    await load(view.kind === "class" ? { ...view, start: tiles.at(-1).id + 1 } : { kind: "batch" });
  }).then(updateScore);
}

function leave(work) {
  if (!busy && (!hasWork || confirm("You have not accepted this batch. Leave it, and lose your changes?"))) act(work);
}

function undo() {
  if (!state.can_undo) return;
  leave(async () => {
    const { tiles: last } = await call("undo", {}, {});
    if (!last.length) return load({ kind: "batch" });
    view = { kind: "batch" };
    show(last.map((tile) => ({ ...tile, isSkipped: !tile.label })), true);
    say("That batch is out of the table again. Correct it, and accept it.", true);
  });
}

function revisit(name) {
  if (name) leave(() => load({ kind: "class", name }));
}

function rename(old) {
  const name = old && prompt(`Rename “${old}” to:`, old)?.trim();
  const isTaken = state.classes.some((each) => each.name === name);
  if (!name || name === old || (isTaken && !confirm(`Merge “${old}” into “${name}”?`))) return;
  act(async () => {
    const { name: spelt } = await call("rename", {}, { old, new: name });
    const renamed = (names) => names && [...new Set(names.map((each) => each === old ? spelt : each))];
    for (const tile of tiles) for (const key of ["label", "before", "first", "other"]) tile[key] = renamed(tile[key]);
    if (view.name === old) view.name = spelt;
  });
}

// A class that exists goes to the selected image. Any other is added.
$("#find").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("#name").value.trim();
  const names = state.classes.map((each) => each.name);
  const known = names.find((name) => name.toLowerCase() === text.toLowerCase());
  $("#name").value = "";
  if (known || !text || tiles.some((tile) => tile.label)) $("#name").blur();
  if (known) assign(known);
  else if (text) await call("add", {}, { name: text }).then(drawTiles, (error) => say(error.message));
};

const columns = () => getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
const KEYS = {
  enter: accept,
  " ": enlarge,
  arrowleft: () => select(selected - 1),
  arrowright: () => select(selected + 1),
  arrowup: () => select(selected - columns()),
  arrowdown: () => select(selected + columns()),
  x: () => answer(null, true),
  0: () => state.several && answer([], true),
  z: undo,
  y: () => leave(() => load({ kind: "doubted" })),
  v: () => revisit(tiles[selected]?.label?.[0]),
  w: () => rename(tiles[selected]?.label?.[0]),
  "/": () => { $("#large").close(); $("#name").focus(); },
  escape: () => view.kind !== "batch" && leave(() => load({ kind: "batch" })),
};

addEventListener("keydown", (event) => {
  // On some layouts the digits need Shift, and the letters are not Latin.
  const place = event.code.match(/^(?:Digit|Key)(.)$/)?.[1];
  const key = (/^[a-z/]$/i.test(event.key) ? event.key : place ?? event.key).toLowerCase();
  if (event.target === $("#name")) return key === "escape" && $("#name").blur();
  if (event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
  if (key === "escape" && $("#large").open) return;
  if (event.target.matches("button") && ["enter", " "].includes(key)) return;
  const chosen = /^[1-9]$/.test(key) && state.classes[key - 1];
  const action = chosen ? () => assign(chosen.name) :
    key.length === 1 && LETTERS.includes(key) ? () => select(LETTERS.indexOf(key)) : KEYS[key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action();
});

// A click leaves the keyboard where it was, so that Enter still accepts.
addEventListener("mousedown", (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  document.activeElement.blur();
});
$("#accept").onclick = accept;
$("#undo").onclick = undo;
$("#skip").onclick = KEYS.x;
$("#none").onclick = KEYS[0];
$("#enlarge").onclick = $("#large").onclick = enlarge;
$("#show-doubted").onclick = KEYS.y;
$("#show-next").onclick = KEYS.escape;
$("#copies").onclick = () => act(() => call("copies", {}, {}).then(() => load(view)));

async function poll() {
  try {
    await call("state");
    if ($("#alert").textContent === GONE) say("");
    if (!tiles.length && reason === "waiting") await act(() => load(view));
  } catch (error) {
    say(error.message);
  }
  setTimeout(poll, tiles.length || reason !== "waiting" ? POLL_MS : 300);
}

// A reload keeps the corrections that were not yet accepted.
act(async () => {
  const draft = JSON.parse(sessionStorage.getItem("draft"));
  await call("state");
  if (draft?.token === TOKEN && draft.version === state.version && draft.tiles.length) {
    view = draft.view;
    show(draft.tiles, draft.hasWork);
  }
  if (!state.classes.length) $("#name").focus();
}).then(poll);
