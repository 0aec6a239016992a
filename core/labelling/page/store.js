// Holds the state, keeps its draft over a reload, and tells the views of each change.

import { initial, kept, next, same } from "./state.js";

const KEY = `draft of ${document.body.dataset.table}`;
const first = JSON.parse(document.body.dataset.view);
const draft = JSON.parse(sessionStorage.getItem(KEY));
const views = [];

export let state = initial(first, same(draft?.first, first) ? draft.state : {});

export function dispatch(type, details = {}) {
  const before = state;
  state = next(state, { type, ...details });
  if (["page", "past", "future"].some((part) => state[part] !== before[part])) {
    sessionStorage.setItem(KEY, JSON.stringify({ first, state: kept(state) }));
  }
  if (state.server) views.forEach((draw) => draw(state));
}

export const set = (values) => dispatch("set", { values });
export const subscribe = (...more) => views.push(...more);
