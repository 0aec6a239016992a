// One image at a time, with zoom and pan down to the file's own pixels.

import { address } from "./api.js";
import { $, captionOf, element, fill } from "./dom.js";

const MOST_ZOOM = 32;
const stage = $("#stage");
const pointers = new Map();
// `zoom` is a multiple of the size that fits the stage, and x and y move the image's centre.
let shown = { id: null };

const image = () => stage.firstChild;
const fitting = () => Math.min(stage.clientWidth / image().naturalWidth, stage.clientHeight / image().naturalHeight);

function place() {
  if (!image()?.naturalWidth) return;
  const scale = fitting() * shown.zoom;
  const [width, height] = [image().naturalWidth * scale, image().naturalHeight * scale];
  const within = (value, size, room) => Math.max(-1, Math.min(1, value / Math.max(1e-9, (size - room) / 2))) * Math.max(0, (size - room) / 2);
  shown.x = within(shown.x, width, stage.clientWidth);
  shown.y = within(shown.y, height, stage.clientHeight);
  Object.assign(image().style, {
    width: `${width}px`, height: `${height}px`, imageRendering: scale > 2 && shown.zoom > 1 ? "pixelated" : "auto",
    translate: `calc(${shown.x}px - 50%) calc(${shown.y}px - 50%)`,
  });
}

// The point under the pointer stays where it is.
export function zoomBy(factor, pointer) {
  if (!image()?.naturalWidth) return;
  const box = stage.getBoundingClientRect();
  const [x, y] = pointer ? [pointer.clientX - box.x - box.width / 2, pointer.clientY - box.y - box.height / 2] : [0, 0];
  const own = 1 / fitting();
  const zoom = Math.max(Math.min(1, own), Math.min(shown.zoom * factor, MOST_ZOOM * Math.max(1, own)));
  Object.assign(shown, { x: x + (shown.x - x) * zoom / shown.zoom, y: y + (shown.y - y) * zoom / shown.zoom, zoom });
  place();
}

export const zoomToFit = () => zoomBy(1 / shown.zoom);
export const zoomToOwnPixels = () => zoomBy(1 / fitting() / shown.zoom);

export function drawViewer({ page }) {
  const tile = page.tiles[page.selected];
  if (!tile) $("#viewer").close();
  if (!$("#viewer").open) return;
  if (tile.id !== shown.id) {
    // The old picture goes with its caption. The small one is at hand, and the whole one follows.
    shown = { id: tile.id, zoom: 1, x: 0, y: 0 };
    stage.replaceChildren(element("img", { src: address(`image/${tile.id}`), alt: "", onload: place, draggable: false }));
    const whole = element("img", { src: address(`image/${tile.id}`, { whole: 1 }), alt: tile.name, draggable: false });
    whole.onload = () => {
      if (shown.id !== tile.id) return;
      stage.replaceChildren(whole);
      place();
    };
  }
  const parts = [captionOf(tile), tile.name, `${page.selected + 1} of ${page.tiles.length}`];
  fill($("#viewer p"), parts, () => [element("b", {}, parts[0]), " · ", element("bdi", {}, parts[1]), ` · ${parts[2]}`]);
  place();
}

stage.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoomBy(Math.exp(-event.deltaY / 400), event);
});
stage.ondblclick = (event) => (shown.zoom > 1 ? zoomToFit() : zoomBy(Math.max(2, 1 / fitting()), event));
stage.onpointerdown = (event) => {
  stage.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, event);
};
stage.onpointerup = stage.onpointercancel = (event) => pointers.delete(event.pointerId);
stage.onpointermove = (event) => {
  const last = pointers.get(event.pointerId);
  if (!last) return;
  const other = [...pointers.values()].find((each) => each !== last);
  const apart = (from) => Math.hypot(from.clientX - other.clientX, from.clientY - other.clientY) || 1;
  if (other) zoomBy(apart(event) / apart(last), other);
  else Object.assign(shown, { x: shown.x + event.clientX - last.clientX, y: shown.y + event.clientY - last.clientY });
  pointers.set(event.pointerId, event);
  place();
};
addEventListener("resize", place);
