// Draws the images: a batch, which is always wholly in view, or the pile, which scrolls.

import { address } from "./api.js";
import { $, captionOf, colourOf, count, element, fill, plural, show } from "./dom.js";
import { isBrowsing, same, targets } from "./state.js";

export const LETTERS = "abcdefghijklmnopqrst";
const EMPTY = {
  waiting: "Looking at the images…",
  done: "No image is left here. Press Finish to fit a model.",
  copies: "Only near copies of labelled images are left. Press Finish to fit a model.",
  example: "Label one image of this class first, and then more can be found.",
};
const SOURCES = { you: "yours", model: "the model's" };

const figures = new Map();
let shownIds = [];
let seenAt = Infinity;
let selectedId = null;

// For how many milliseconds every picture has been in view.
export const timeInView = () => performance.now() - seenAt;
export const columns = () => getComputedStyle(figures.get(selectedId)?.parentNode ?? $("#picks .tiles")).gridTemplateColumns.split(" ").length;

function noteIfSeen() {
  if (seenAt === Infinity && [...figures.values()].every((figure) => figure.firstChild.complete)) seenAt = performance.now();
}

function newFigure(tile, isLazy) {
  const image = element("img", { loading: isLazy ? "lazy" : "eager", alt: `${tile.name} cannot be shown`, onload: noteIfSeen, onerror: noteIfSeen, draggable: false });
  image.src = address(`image/${tile.id}`);
  return element("figure", { title: tile.name }, image, element("kbd"), element("figcaption"));
}

function arrange(state) {
  const { tiles } = state.page;
  const ids = tiles.map((tile) => [tile.id, tile.is_random]);
  if (same(ids, shownIds)) return;
  const isLonger = isBrowsing(state) && shownIds.length && same(ids[0], shownIds[0]);
  const old = new Map(figures);
  figures.clear();
  for (const tile of tiles) figures.set(tile.id, (isBrowsing(state) && old.get(tile.id)) || newFigure(tile, isBrowsing(state)));
  const top = $("#grid").scrollTop;
  for (const [section, isRandom] of [[$("#checks"), true], [$("#picks"), false]]) {
    const own = tiles.filter((tile) => tile.is_random === isRandom);
    section.lastChild.replaceChildren(...own.map((tile) => figures.get(tile.id)));
    section.hidden = !own.length;
    section.style.setProperty("--wide-rows", Math.ceil(own.length / 7));
    section.style.setProperty("--tall-rows", Math.ceil(own.length / 6));
  }
  $("#grid").scrollTop = isLonger ? top : 0;
  [shownIds, seenAt] = [ids, Infinity];
  noteIfSeen();
}

function heading({ view, tiles, reason }) {
  const hasSuggestions = tiles.some((tile) => tile.suggested);
  const how = hasSuggestions ? " Correct the labels that are wrong." : "";
  if (view.kind === "like") return [`Images like ${view.file}.`, how];
  if (view.kind === "find") {
    return [`The likeliest to be ${view.name}.`, reason === "dry" ? " The last two batches had none, so the search seems to have run dry." : how];
  }
  return hasSuggestions ? ["The model's suggestions.", how] : ["Typical images.", " Later batches come with suggestions."];
}

function emptyText(state) {
  if (!isBrowsing(state) || state.page.reason === "waiting") return EMPTY[state.page.reason];
  if (state.server.is_thinking) return "The model is catching up with your labels…";
  return state.page.view.status === "doubted" ? "The model doubts none of the labels." : "No image fits these filters.";
}

export function drawGrid(state) {
  const { page, server } = state;
  const marked = new Set(page.marked);
  $("#grid").className = `${isBrowsing(state) ? "pile" : "batch"}${state.isBusy ? " busy" : ""}`;
  arrange(state);
  page.tiles.forEach((tile, place) => {
    const figure = figures.get(tile.id);
    const [, key, caption] = figure.children;
    const note = tile.other ? `yours; looks like ${tile.other.join(", ") || "no class"}` : [SOURCES[tile.source], tile.status].filter(Boolean).join(", ");
    figure.dataset.place = place;
    figure.classList.toggle("selected", place === page.selected);
    figure.classList.toggle("marked", marked.has(tile.id));
    figure.classList.toggle("skipped", !!tile.isSkipped);
    figure.classList.toggle("changed", !isBrowsing(state) && !same(tile.label, tile.suggested));
    show(key, isBrowsing(state) ? marked.has(tile.id) && "✓" : LETTERS[place].toUpperCase());
    caption.className = tile.label ? "answer" : "";
    caption.title = captionOf(tile);
    caption.style.setProperty("--class", colourOf(server, tile.label?.[0]));
    fill(caption, [captionOf(tile), note], () => [element("bdi", {}, captionOf(tile)), element("small", {}, note)]);
  });
  const id = page.tiles[page.selected]?.id;
  if (id !== selectedId && isBrowsing(state)) figures.get(id)?.scrollIntoView({ block: "nearest" });
  selectedId = id;
  const [title, rest] = heading(page);
  fill($("#picks h2"), [title, rest], () => [element("b", {}, title), rest]);
  $("#empty").hidden = page.tiles.length > 0;
  show($("#empty p"), emptyText(state));
  $("#copies").hidden = page.reason !== "copies";
  drawFilters(state);
}

function drawFilters(state) {
  const { page, server } = state;
  const { name, source, status } = $("#filters").elements;
  $("#filters").hidden = !isBrowsing(state);
  const names = [...server.classes.map((each) => each.name), ...(server.several ? [""] : [])];
  fill(name, names, () => [new Option("Any class", ""), ...names.map((each) => new Option(each || "No class", `=${each}`))]);
  name.value = page.view.name === undefined ? "" : `=${page.view.name}`;
  source.value = page.view.source ?? "";
  status.value = page.view.status ?? "";
  $("#total").textContent = `${plural(page.total, "image")}, the least sure first`;
  $("#mark-all").textContent = page.marked.length ? "Select none" : `Select these ${count(page.tiles.length)}`;
}

function hint(state) {
  const { page, server } = state;
  if (!server.classes.length) return "First add your classes.";
  if (!page.tiles.length) return "";
  if (isBrowsing(state)) return "Click images to select them, and then a class. That is saved at once.";
  if (page.view.kind === "check" && server.score) {
    return server.score.more_checks ? `About ${count(server.score.more_checks)} more checks would narrow the score to 5 points either way.` : "The score is already good to about 5 points either way.";
  }
  return server.several ? "Select an image, and switch its classes on or off." : "Press a class's number, or click it, for the selected image.";
}

export function drawFooter(state) {
  const { page, past, future } = state;
  const chosen = isBrowsing(state) ? targets(state) : page.tiles;
  const answers = chosen.filter((tile) => tile.label || (tile.isSkipped && !isBrowsing(state))).length;
  const share = answers && answers < chosen.length ? ` ${answers} of ${chosen.length}` : "";
  $("#accept").textContent = isBrowsing(state) ? `Confirm ${plural(answers, "label")}` : `Accept${share}`;
  $("#accept").disabled = !answers;
  $("#skip").textContent = $("#viewer-skip").textContent = targets(state).some((tile) => tile.before && !tile.is_random) ? "Remove label" : "Skip";
  for (const button of ["#skip", "#enlarge", "#like"]) $(button).disabled = !page.tiles.length;
  Object.assign($("#undo"), { disabled: !past.length, title: past.length ? `Undo ${past.at(-1).what}` : "" });
  Object.assign($("#redo"), { hidden: !future.length, title: future.length ? `Redo ${future.at(-1).what}` : "" });
  $("#hint").textContent = state.notice || hint(state);
  $("#hint").classList.toggle("told", !!state.notice);
}
