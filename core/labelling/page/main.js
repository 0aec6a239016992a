// Joins keys, clicks and forms to the actions, and starts the page.

import * as actions from "./actions.js";
import { drawDialogs } from "./dialogs.js";
import { $, show } from "./dom.js";
import { drawClasses, drawHeader } from "./frame.js";
import { LETTERS, columns, drawFooter, drawGrid, timeInView } from "./grid.js";
import { choices, isBrowsing } from "./state.js";
import { dispatch, set, state, subscribe } from "./store.js";
import { drawViewer, zoomBy, zoomToFit, zoomToOwnPixels } from "./viewer.js";

const GLANCE_MS = 500;
const ZOOM_STEP = 1.5;
const NEAR_THE_END_PX = 600;

const current = () => state.page.tiles[state.page.selected];
const move = (places) => actions.select(state.page.selected + places);
const browse = (filters) => actions.open({ kind: "browse", ...filters });
const toGrid = () => $("#grid").focus();
let lastKey = "";
// The keys since a class was added may have been meant as another name, such as "20x".
let mayBeAName = false;
let editedClass = null;

// Nothing is saved that the user has not seen and meant. A letter before Enter is a typed word.
function accept(followsAWord = false) {
  if (isBrowsing(state)) return actions.accept();
  if (followsAWord) return set({ notice: "Press Enter again to accept this batch. To type a class's name, press / first." });
  if (timeInView() < 0) return set({ notice: "Wait until every picture is shown." });
  if (state.page.isEdited || timeInView() > GLANCE_MS) actions.accept();
}

function enlarge() {
  if ($("#viewer").open) return $("#viewer").close();
  if (!current()) return;
  $("#viewer").showModal();
  dispatch("markedAll", { ids: [] });
}

function moreLikeThis() {
  $("#viewer").close();
  if (current()) actions.open({ kind: "like", id: current().id, file: current().name });
}

// Dialogs

function ask(dialog) {
  $("#viewer").close();
  dialog.querySelector(".error")?.toggleAttribute("hidden", true);
  dialog.showModal();
}

async function submit(dialog, step) {
  const error = await step;
  show(dialog.querySelector(".error"), error);
  if (!error) dialog.close();
  return !error;
}

function editClass(name) {
  if (name === "") return browse({ name });
  const record = state.server.classes.find((each) => each.name === name);
  if (!record) return;
  editedClass = name;
  $("#class h2").textContent = $("#class input").value = name;
  $("#class-rename").textContent = "Rename";
  $("#class-delete").hidden = record.count > 0;
  ask($("#class"));
  $("#class input").select();
}

$("#class input").oninput = ({ target }) => {
  const isTaken = state.server.classes.some((each) => each.name === target.value.trim() && each.name !== editedClass);
  $("#class-rename").textContent = isTaken ? "Merge the two" : "Rename";
};
$("#class form").onsubmit = (event) => {
  event.preventDefault();
  const name = $("#class input").value.trim();
  submit($("#class"), actions.step("rename", { old: editedClass, new: name }, `renaming ${editedClass} to ${name}`));
};
$("#add form").onsubmit = async (event) => {
  event.preventDefault();
  const names = $("#add textarea").value.split("\n").map((line) => line.trim()).filter(Boolean);
  if (await submit($("#add"), actions.step("add", { names }, `adding ${names.join(", ")}`))) $("#add textarea").value = "";
};
$("#add textarea").onkeydown = (event) => {
  if (event.key !== "Enter" || !event.target.value.endsWith("\n")) return;
  event.preventDefault();
  $("#add form").requestSubmit();
};
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclose = () => document.querySelector("dialog[open]") || document.activeElement === $("#name") || toGrid();
  dialog.querySelector(".close")?.addEventListener("click", () => dialog.close());
}

// The box for a class's name. After a new class it keeps the focus, so that a second name is no hotkeys.

function clearBox() {
  $("#name").value = "";
  set({ typed: "", choice: 0 });
}

function choose({ name, isNew }) {
  clearBox();
  mayBeAName = isNew;
  if (isNew) return actions.addAndGive(name);
  if (!$("#viewer").open) toGrid();
  actions.give(name);
}

$("#name").oninput = ({ target }) => set({ typed: target.value.trim() && target.value, choice: 0 });
$("#find").onsubmit = (event) => {
  event.preventDefault();
  if (state.typed) choose(choices(state)[state.choice]);
  else toGrid();
};

// Whether the box has dealt with the key. In an empty one, a class's number still gives that class.
function typeInBox(key, event) {
  const step = { arrowdown: 1, arrowup: -1 }[key];
  if (key === "escape") {
    clearBox();
    toGrid();
  } else if (step && state.typed) {
    event.preventDefault();
    set({ choice: Math.max(0, Math.min(state.choice + step, choices(state).length - 1)) });
  } else if (!state.typed && key === "/") {
    event.preventDefault();
  } else if (!state.typed && (key.startsWith("arrow") || (lastKey !== "/" && classOf(key)))) {
    toGrid();
    return false;
  }
  return true;
}

// Keys

const classOf = (key) => state.server.classes.find((each) => each.key === key);
function acceptByKey() {
  const followsAWord = mayBeAName || /^[a-w]$/.test(lastKey);
  mayBeAName = false;
  accept(followsAWord);
}

const KEYS = {
  enter: () => ($("#viewer").open ? $("#viewer").close() : acceptByKey()),
  " ": enlarge,
  arrowleft: () => move(-1),
  arrowright: () => move(1),
  arrowup: () => moveByRow(-1),
  arrowdown: () => moveByRow(1),
  x: () => actions.give(null),
  0: () => state.server.several && actions.give(""),
  z: (event) => (event.shiftKey ? actions.redo() : actions.undo()),
  u: moreLikeThis,
  y: () => browse({ status: "doubted" }),
  v: () => current()?.label && browse({ name: current().label[0] ?? "" }),
  w: () => editClass(current()?.label?.[0]),
  "/": () => { $("#viewer").close(); $("#name").focus(); },
  "?": () => ask($("#help")),
  "+": () => zoomBy(ZOOM_STEP),
  "=": () => zoomBy(ZOOM_STEP),
  "-": () => zoomBy(1 / ZOOM_STEP),
  escape: () => (state.page.marked.length ? dispatch("markedAll", { ids: [] }) : state.page.view.kind !== "next" && actions.open({ kind: "next" })),
};

// The checks' last row may be short, so a row is found by where the images lie.
function moveByRow(direction) {
  const from = $("figure.selected")?.getBoundingClientRect();
  if (!from || $("#viewer").open) return move(direction);
  const near = [...document.querySelectorAll("figure")].slice(Math.max(0, state.page.selected - 2 * columns()), state.page.selected + 2 * columns());
  const distance = (figure) => {
    const box = figure.getBoundingClientRect();
    return direction * (box.y - from.y) > 1 ? 100 * Math.abs(box.y - from.y) + Math.abs(box.x - from.x) : Infinity;
  };
  const [nearest] = near.filter((figure) => distance(figure) < Infinity).sort((a, b) => distance(a) - distance(b));
  if (nearest) actions.select(Number(nearest.dataset.place));
}

function actionFor(key) {
  if (classOf(key)) return () => actions.give(classOf(key).name);
  if (key.length === 1 && LETTERS.includes(key)) return isBrowsing(state) ? null : () => actions.select(LETTERS.indexOf(key));
  return Object.hasOwn(KEYS, key) ? KEYS[key] : null;
}

addEventListener("keydown", (event) => {
  // On some layouts the digits need Shift, and the letters are not Latin.
  const place = event.code.match(/^(?:Digit|Key)(.)$/)?.[1];
  const key = (/^[a-z/?]$/i.test(event.key) ? event.key : place ?? event.key).toLowerCase();
  const dialog = document.querySelector("dialog[open]");
  if (!state.server || key === "shift" || (dialog && (dialog.id !== "viewer" || key === "escape"))) return;
  if (event.target === $("#name") && typeInBox(key, event)) {
    lastKey = key === "/" ? key : "";
    return;
  }
  const isShortcut = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  const isForAControl = event.target.matches("select") || (event.target.matches("button, a") && ["enter", " "].includes(key));
  const action = !isShortcut && !isForAControl && actionFor(key);
  if (action) event.preventDefault();
  if (action && (!event.repeat || key.startsWith("arrow"))) action(event);
  lastKey = key;
});

// Clicks. One leaves the keyboard on the images, so that Enter still accepts.

addEventListener("mousedown", (event) => {
  lastKey = "";
  mayBeAName = false;
  if (!event.target.closest("button") || event.target.closest("dialog:not(#viewer)")) return;
  event.preventDefault();
  if (!$("#viewer").open) toGrid();
});

const closing = (dialog, action) => () => { $(dialog).close(); action(); };
const BUTTONS = {
  "show-next": () => actions.open({ kind: "next" }),
  "show-check": () => actions.open({ kind: "check" }),
  "show-browse": () => browse({}),
  ...Object.fromEntries(["add", "score", "problems", "finish", "help"].map((name) => [`show-${name}`, () => ask($(`#${name}`))])),
  accept: () => accept(),
  undo: actions.undo,
  redo: actions.redo,
  skip: KEYS.x,
  enlarge,
  like: moreLikeThis,
  "mark-all": () => dispatch("markedAll", { ids: state.page.marked.length ? [] : state.page.tiles.map((tile) => tile.id) }),
  copies: () => actions.wish("copies"),
  keep: () => actions.wish("keep"),
  "take-out": () => actions.step("take_out", {}, "keeping the table as it was saved"),
  fit: () => actions.wish("fit"),
  "stop-fit": () => actions.wish("stop_fit"),
  "score-check": closing("#score", () => actions.open({ kind: "check" })),
  "class-browse": closing("#class", () => browse({ name: editedClass })),
  "class-find": closing("#class", () => actions.open({ kind: "find", name: editedClass })),
  "class-delete": () => submit($("#class"), actions.step("delete", { name: editedClass }, `deleting ${editedClass}`)),
  previous: () => move(-1),
  next: () => move(1),
  "zoom-in": KEYS["+"],
  "zoom-out": KEYS["-"],
  "zoom-own": zoomToOwnPixels,
  "zoom-fit": zoomToFit,
  "viewer-skip": KEYS.x,
  "viewer-close": enlarge,
};
for (const [id, action] of Object.entries(BUTTONS)) $(`#${id}`).onclick = () => state.server && action();

for (const list of [$("#chips"), $("#viewer-chips")]) {
  list.onclick = ({ target }) => {
    const { name, action } = target.closest("button")?.dataset ?? {};
    if (action === "more") editClass(name);
    else if (action) choose({ name, isNew: action === "add" });
  };
}

$("#grid").onclick = (event) => {
  const place = Number(event.target.closest("figure")?.dataset.place ?? -1);
  if (place < 0 || state.isBusy) return;
  if (isBrowsing(state)) dispatch("marked", { place, isRange: event.shiftKey });
  else actions.select(place);
};
$("#grid").ondblclick = (event) => event.target.closest("figure") && enlarge();
$("#grid").onscroll = ({ target }) => target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_THE_END_PX && actions.loadMore();
$("#filters").onchange = () => {
  const { name, source, status } = Object.fromEntries(new FormData($("#filters")));
  browse({ ...(name && { name: name.slice(1) }), ...(source && { source }), ...(status && { status }) });
  toGrid();
};

subscribe(drawHeader, drawClasses, drawGrid, drawFooter, drawViewer, drawDialogs);
toGrid();
await actions.poll();
if (state.server && !state.server.classes.length) ask($("#add"));
