// Draws the dialogs for the score, the files that are left out, and the fit.

import { address } from "./api.js";
import { $, count, element, fill, plural, show } from "./dom.js";

const CLEARLY = 2;
const FEW_CHECKS = 50;

function advice({ curve, lead, images }, server) {
  if (server.labels + server.left_out >= server.images) return "Every image has a label, so the score is for new images.";
  if (lead > CLEARLY && curve.at(-1).score > curve.at(-2).score) return "More labels still help: the model is clearly better than it was with half of them.";
  return images < FEW_CHECKS ? "These checks are too few to show whether more labels help." : "The later half of the labels brought no gain that the checks can show.";
}

function scoreLines(server) {
  const { score, start_score: start, skipped_checks: skipped } = server;
  const lines = [];
  if (score) {
    const [low, high] = score.interval.map(Math.round);
    const metric = score.metric === "map" ? "mean average precision" : "accuracy";
    lines.push(`About ${Math.round(score.score)}% ${metric}, and likely between ${low} and ${high}. That rests on ${plural(score.images, "blind check")}, of which it gets ${count(score.wrong)} wrong.`);
    if (Math.round(score.score) !== Math.round(score.curve.at(-1).score)) lines.push(`Those alone would give ${Math.round(score.curve.at(-1).score)}%, as in the curve. The score also allows for how sure the model is of your other images.`);
    if (score.more_checks) lines.push(`About ${count(score.more_checks)} more checks would narrow that to 5 points either way.`);
    lines.push(advice(score, server));
  } else {
    lines.push("The score appears once ten blind checks have a label. They are picked at random, so they measure the model fairly.");
  }
  if (skipped) lines.push(`You skipped ${plural(skipped, "check")}. The score says nothing of such images.`);
  if (start) lines.push(`The model that you started from gets ${count(start[0])} of ${plural(start[1], "check")} right.`);
  return lines;
}

function curveParts(curve) {
  if (!(curve?.length > 1)) return [];
  const least = Math.min(95, ...curve.map((point) => point.interval[0]));
  const x = (point) => 26 + 216 * (point.labels - curve[0].labels) / (curve.at(-1).labels - curve[0].labels);
  const y = (score) => 92 - 76 * (score - least) / (100 - least);
  const part = (tag, attributes, text = "") => {
    const node = document.createElementNS($("#curve").namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
    return node;
  };
  const edge = (end) => curve.map((point) => `${x(point)},${y(point.interval[end])}`);
  return [
    part("polygon", { class: "band", points: [...edge(0), ...edge(1).reverse()].join(" ") }),
    part("polyline", { class: "line", points: curve.map((point) => `${x(point)},${y(point.score)}`).join(" ") }),
    ...curve.map((point) => part("text", { x: x(point), y: y(point.score) - 6 }, `${Math.round(point.score)}%`)),
    ...curve.map((point, n) => part("text", { x: x(point), y: 106 }, count(point.labels) + (n ? "" : " labels"))),
  ];
}

const FIT_STATUS = {
  unstarted: () => "A fit looks for the best model for these labels, and writes a report on it. By default it takes at most 15 minutes.",
  running: (fit) => `Fitting, for ${Math.round(fit.seconds)} seconds so far. You can close this and go on labelling.`,
  failed: () => "The fit has stopped. Its last words are below, and it goes on from there if you start it again.",
  finished: (fit) => `The model is in ${fit.folder}.`,
};

function drawFinish({ fit, labels }, hasDraft) {
  const isRunning = fit.status === "running";
  const isFinished = fit.status === "finished";
  Object.assign($("#fit"), { hidden: isRunning, disabled: !labels, textContent: isFinished ? "Fit again" : "Fit a model" });
  $("#stop-fit").hidden = $("#finish progress").hidden = !isRunning;
  $("#fit-status").textContent = FIT_STATUS[fit.status](fit) + (hasDraft && !isFinished ? " Your changes to the open batch count only once you accept it." : "");
  show($("#finish pre"), !isFinished && fit.lines.join("\n"));
  Object.assign($("#open-report"), { hidden: !isFinished, href: address("report") });
  $("#save-table").href = address("table");
  show($("#command"), fit.command);
  const frame = $("#finish iframe");
  if (isFinished && frame.hidden) frame.src = address("report");
  frame.hidden = !isFinished;
  $("#finish").classList.toggle("wide", isFinished);
}

export function drawDialogs({ server, page, parked }) {
  const lines = scoreLines(server);
  fill($("#score div"), lines, () => lines.map((line) => element("p", {}, line)));
  fill($("#curve"), server.score?.curve ?? null, () => curveParts(server.score?.curve));
  const unlisted = server.left_out - server.problems.length;
  fill($("#problems ul"), [server.problems, unlisted], () => [
    ...server.problems.map(({ name, reason }) => element("li", {}, element("b", {}, name), `: ${reason}`)),
    ...(unlisted ? [element("li", {}, `And ${count(unlisted)} more. ipumae check lists them all.`)] : []),
  ]);
  drawFinish(server, page.isEdited || parked.length > 0);
}
