// What the user can do. Whatever needs the server runs alone, and nothing else changes meanwhile.

import { Unreachable, get, post } from "./api.js";
import { plural } from "./dom.js";
import { isBrowsing, labelled, targets } from "./state.js";
import { dispatch, set, state } from "./store.js";

const POLL_MS = 1500;
const WAITING_POLL_MS = 300;
const PATIENCE_MS = 4000;

function heard(answer) {
  dispatch("heard", answer);
  return answer;
}

// Resolves to the error's text, or to "". A failure to save is shown until a save succeeds.
async function alone(work, failing = "Not saved") {
  if (state.isBusy) return "Wait a moment.";
  set({ isBusy: true });
  try {
    await work();
    return "";
  } catch (error) {
    set({ isOffline: error instanceof Unreachable });
    if (failing === "Not saved") set({ failure: `${failing}: ${error.message}` });
    else if (failing) set({ notice: `${failing}: ${error.message}` });
    return error.message;
  } finally {
    set({ isBusy: false });
  }
}

async function save(path, body) {
  const answer = heard(await post(path, body));
  set({ failure: "" });
  return answer;
}

function tellRefused({ refused }, before = "") {
  if (refused) set({ notice: `${before}${plural(refused, "image")} had been changed elsewhere since, and stayed so.` });
}

async function load(isMore = false) {
  const { view, tiles } = state.page;
  const query = { ...view, start: isMore ? tiles.length : 0 };
  dispatch("loaded", { ...heard(await get(isBrowsing(state) ? "browse" : "batch", query)), view, isMore });
}

// The poll tries again if this fails.
const reload = () => alone(load, "Nothing to show");

export function open(view) {
  if (state.isBusy) return;
  dispatch("opened", { view });
  if (!state.page.tiles.length) reload();
}

export function loadMore() {
  if (isBrowsing(state) && state.page.tiles.length < state.page.total) alone(() => load(true), "Nothing more to show");
}

export function select(place) {
  if (!state.isBusy) dispatch("selected", { place });
}

// Gives the selected images a class, "" for none, or null to skip them.
export function give(name) {
  const { several } = state.server;
  const tiles = labelled(targets(state), name, several);
  if (state.isBusy || !tiles.length) return;
  const whom = tiles.length > 1 ? plural(tiles.length, "image") : tiles[0].name;
  const what = name === null ? `skipping ${whom}` : `labelling ${whom} as ${name || "no class"}`;
  const movesOn = !several || !name;
  if (isBrowsing(state)) saveAtOnce(tiles, what, movesOn);
  else dispatch("drafted", { tiles, what, movesOn });
}

function saveAtOnce(tiles, what, movesOn) {
  alone(async () => {
    const answer = await save("accept", { tiles });
    dispatch("stepped", { what, step: answer.step });
    if (answer.refused) await load();
    else dispatch("relabelled", { tiles, movesOn });
    tellRefused(answer);
  });
}

// A batch whose answer was lost keeps its name, so that sending it again counts once.
const requests = new WeakMap();

export async function accept() {
  const { tiles, view } = state.page;
  if (isBrowsing(state)) {
    const shown = targets(state).filter((tile) => tile.label);
    if (shown.length) saveAtOnce(shown, `confirming ${plural(shown.length, "label")}`, true);
    return;
  }
  // An image that was neither labelled nor skipped may come again.
  const answered = tiles.filter((tile) => tile.label || tile.isSkipped);
  if (!answered.length) return;
  if (!requests.has(tiles)) requests.set(tiles, crypto.randomUUID());
  await alone(async () => {
    const answer = await save("accept", { tiles: answered, request: requests.get(tiles), sought: view.kind === "find" ? view.name : null });
    requests.delete(tiles);
    dispatch("accepted", { what: `accepting ${plural(answered.length, "image")}`, step: answer.step });
    tellRefused(answer);
    await load().catch(() => {});
  });
}

function travel(from, to, verb) {
  const entry = state[from].at(-1);
  if (!entry) return;
  alone(async () => {
    const answer = entry.step ? await save("undo", { step: entry.step }) : {};
    dispatch("travelled", { from, to, step: answer.step });
    if (isBrowsing(state) || !state.page.tiles.length) await load().catch(() => {});
    const isVoid = entry.step && !answer.step;
    set({ notice: isVoid ? `Nothing is left to take back of ${entry.what}.` : `${verb} ${entry.what}.` });
    tellRefused(answer, `${state.notice} `);
  });
}

export const undo = () => travel("past", "future", "Undid");
export const redo = () => travel("future", "past", "Redid");

// A step that a dialog asks for. The dialog shows what goes wrong.
export function step(path, body, what) {
  return alone(async () => {
    dispatch("stepped", { what, step: (await save(path, body)).step });
    if (isBrowsing(state)) await load();
  }, "");
}

export async function addAndGive(name) {
  let spelling;
  const error = await alone(async () => {
    const answer = await save("add", { names: [name] });
    dispatch("stepped", { what: `adding the class ${name}`, step: answer.step });
    [spelling] = answer.names;
  }, "Not added");
  if (!error) give(spelling);
}

export async function wish(path) {
  await post(path).then(heard, (error) => set({ notice: `That failed: ${error.message}` }));
  if (path === "copies") reload();
}

export async function poll() {
  const wasThinking = state.server?.is_thinking;
  await get("state", {}, PATIENCE_MS).then(heard, () => set({ isOffline: true }));
  const { tiles, reason } = state.page;
  const mayHaveTiles = reason === "waiting" || (isBrowsing(state) && wasThinking);
  if (!state.isOffline && !tiles.length && mayHaveTiles) await reload();
  setTimeout(poll, state.page.reason === "waiting" ? WAITING_POLL_MS : POLL_MS);
}
