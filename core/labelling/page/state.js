// The page's one state, and the one function from a state and an action to the next.
// A page is a view with its tiles. An entry of `past` or `future` is a named step: it may have a
// step of the server's to take back, and a page to return to.

const MOST_STEPS = 100;

export const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
export const isBrowsing = (state) => state.page.view.kind === "browse";
export const emptyPage = (view) => ({ view, tiles: [], selected: 0, marked: [], reason: "waiting", total: 0, isEdited: false });

export function initial(view, kept) {
  return {
    server: null, page: emptyPage(view), parked: [], past: [], future: [], ...kept,
    isBusy: false, isOffline: false, failure: "", notice: "", typed: "", choice: 0,
  };
}

// What a reload keeps.
export function kept({ page, parked, past, future }) {
  return { page: page.view.kind === "browse" ? emptyPage(page.view) : page, parked, past, future };
}

// The tiles that a class or a skip is for.
export function targets({ page }) {
  const marked = new Set(page.marked);
  return marked.size ? page.tiles.filter((tile) => marked.has(tile.id)) : page.tiles.slice(page.selected, page.selected + 1);
}

// A class's name, "" for no class, or null to skip.
export function labelled(tiles, name, several) {
  const has = tiles.every((tile) => tile.label?.includes(name));
  return tiles.map((tile) => {
    const others = (tile.label ?? []).filter((each) => each !== name);
    const label = name === null ? null : name === "" ? [] : !several ? [name] : has ? others : [...others, name].sort();
    return { ...tile, label, isSkipped: name === null };
  });
}

// The classes that fit what is typed, the best first. The last choice may be a new class.
export function choices({ server, typed }) {
  const text = typed.trim().toLowerCase();
  const rank = ({ name }) => [name.toLowerCase() === text, name.toLowerCase().startsWith(text), name.toLowerCase().includes(text)].indexOf(true);
  const found = server.classes.filter((each) => rank(each) >= 0);
  if (!text) return found;
  found.sort((a, b) => rank(a) - rank(b));
  return found.length && rank(found[0]) === 0 ? found : [...found, { name: typed.trim(), isNew: true }];
}

function withTiles(page, changed) {
  const byId = new Map(changed.map((tile) => [tile.id, tile]));
  return { ...page, tiles: page.tiles.map((tile) => byId.get(tile.id) ?? tile) };
}

function remember(state, entry) {
  return { ...state, past: [...state.past, entry].slice(-MOST_STEPS), future: [], notice: "" };
}

const ACTIONS = {
  heard: (state, { server }) => ({
    ...state, isOffline: false, server: server.version < state.server?.version && !state.isOffline ? state.server : server,
  }),
  set: (state, { values }) => ({ ...state, ...values }),

  // A batch with work in it waits for the user's return.
  opened(state, { view }) {
    const parked = state.page.isEdited ? [...state.parked, state.page] : state.parked;
    const waiting = parked.find((page) => same(page.view, view));
    return { ...state, page: waiting ?? emptyPage(view), parked: parked.filter((page) => page !== waiting), notice: "" };
  },
  loaded(state, { view, tiles, reason = "", total = 0, isMore }) {
    if (!same(view, state.page.view)) return state;
    if (!isMore) return { ...state, page: { ...emptyPage(view), tiles, reason, total } };
    const known = new Set(state.page.tiles.map((tile) => tile.id));
    const all = [...state.page.tiles, ...tiles.filter((tile) => !known.has(tile.id))];
    return { ...state, page: { ...state.page, tiles: all, total: all.length > known.size ? total : all.length } };
  },

  selected: (state, { place }) => (state.page.tiles[place] ? { ...state, page: { ...state.page, selected: place } } : state),
  marked(state, { place, isRange }) {
    const { tiles, selected, marked } = state.page;
    const ids = tiles.slice(Math.min(place, isRange ? selected : place), 1 + Math.max(place, isRange ? selected : place)).map((tile) => tile.id);
    const isOff = !isRange && marked.includes(ids[0]);
    return { ...state, page: { ...state.page, selected: place, marked: isOff ? marked.filter((id) => id !== ids[0]) : [...new Set([...marked, ...ids])] } };
  },
  markedAll: (state, { ids }) => ({ ...state, page: { ...state.page, marked: ids } }),

  drafted(state, { tiles, what, movesOn }) {
    const selected = Math.min(state.page.selected + movesOn, state.page.tiles.length - 1);
    return { ...remember(state, { what, page: state.page }), page: { ...withTiles(state.page, tiles), selected, isEdited: true } };
  },
  stepped: (state, { what, step }) => (step ? remember(state, { what, step }) : state),
  accepted: (state, { what, step }) => ({ ...remember(state, { what, step, page: state.page }), page: emptyPage(state.page.view) }),
  // In Browse a label is saved at once. A doubted one leaves the list, and any other keeps its place.
  relabelled(state, { tiles, movesOn }) {
    const done = new Set(tiles.map((tile) => tile.id));
    const page = withTiles(state.page, tiles.map((tile) => ({ ...tile, before: tile.label, source: tile.label ? "you" : "skipped", status: "", other: null })));
    const isDoubts = page.view.status === "doubted";
    const left = isDoubts ? page.tiles.filter((tile) => !done.has(tile.id)) : page.tiles;
    const selected = Math.max(0, Math.min(page.selected + (movesOn && !isDoubts), left.length - 1));
    const total = page.total - page.tiles.length + left.length;
    return { ...state, page: { ...page, tiles: left, selected, total, marked: movesOn || isDoubts ? [] : page.marked } };
  },

  // Undo goes from "past" to "future", and redo the other way.
  travelled(state, { from, to, step }) {
    const entry = state[from].at(-1);
    const page = entry.page ?? state.page;
    const isLeft = entry.page && state.page.isEdited && !same(state.page.view, page.view);
    const back = { what: entry.what, step, page: entry.page && (same(state.page.view, page.view) ? state.page : parkedOr(state, page.view)) };
    const parked = [...state.parked.filter((each) => !entry.page || !same(each.view, page.view)), ...(isLeft ? [state.page] : [])];
    return { ...state, page, parked, [from]: state[from].slice(0, -1), [to]: [...state[to], back] };
  },
};

function parkedOr(state, view) {
  return state.parked.find((page) => same(page.view, view)) ?? emptyPage(view);
}

// A draft follows a renaming, and loses a class that was deleted.
function followed(page, { classes, renames, several }) {
  const names = new Set(classes.map((each) => each.name));
  const renamed = (name) => (Object.hasOwn(renames, name) ? renames[name] : name);
  const follow = (label) => {
    if (!label || label.every((name) => names.has(name))) return label;
    const now = [...new Set(label.map(renamed).filter((name) => names.has(name)))].sort();
    return now.length || several ? now : null;
  };
  const tiles = page.tiles.map((tile) => ({ ...tile, label: follow(tile.label), suggested: follow(tile.suggested) }));
  const view = page.view.name ? { ...page.view, name: renamed(page.view.name) } : page.view;
  return same([tiles, view], [page.tiles, page.view]) ? page : { ...page, tiles, view };
}

export function next(state, action) {
  const after = ACTIONS[action.type](state, action);
  return after.server ? { ...after, page: followed(after.page, after.server) } : after;
}
