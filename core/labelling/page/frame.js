// Draws what surrounds the images: the header, the warnings and the classes.

import { $, colourOf, count, element, fill, plural, show } from "./dom.js";
import { choices } from "./state.js";

const OFFLINE = "The server is not answering, so nothing can be saved for now. What you accepted is safe. " +
  "If it was stopped, run ipumae label again and open the address that it prints.";

export function drawHeader({ server, page, isOffline, failure }) {
  const { score, put_back: putBack } = server;
  for (const kind of ["next", "check", "browse"]) $(`#show-${kind}`).ariaCurrent = page.view.kind === kind ? "page" : null;
  $("#saved").textContent = `${plural(server.labels, "label")} saved`;
  show($("#show-problems"), server.left_out && `${plural(server.left_out, "file")} left out`);
  const skipped = server.skipped_checks ? `, ${count(server.skipped_checks)} skipped` : "";
  $("#show-score").textContent = score ? `Score ${Math.round(score.score)}% (${score.interval.map(Math.round).join(" to ")})${skipped}` : "No score yet";
  $("#show-finish").textContent = server.fit.status === "running" ? "Fitting…" : "Finish";

  const problem = server.table_problem && `The table needs mending, and what you accepted is safe in its history: ${server.table_problem}`;
  show($("#alert"), isOffline ? OFFLINE : problem || failure);
  $("#put-back").hidden = !putBack;
  if (putBack) $("#put-back span").textContent = `The table was saved without ${plural(putBack[1], "later change")}, as an old copy would be. They were put back.`;
  show($("#lax"), score?.lax && `The model gets ${score.wrong} of your ${score.images} blind checks wrong, yet you corrected only ` +
    `${count(score.lax.corrected)} of its ${count(score.lax.suggested)} suggestions. Some accepted labels are probably wrong: go over them in Browse.`);

  $("#computing").hidden = server.computed === server.images;
  Object.assign($("#computing progress"), { max: server.images, value: server.computed });
  $("#computing small").textContent = `Looked at ${count(server.computed)} of ${count(server.images)}. You need not wait.`;
}

function withNoClass(server, classes) {
  return server.several ? [...classes, { name: "", key: "0", count: server.with_no_class }] : classes;
}

function chip(server, each, hasCount) {
  const name = each.isNew ? `Add “${each.name}”` : each.name || "No class";
  const button = element("button", { className: "chip", title: name }, element("kbd", {}, each.key ?? ""), element("bdi", {}, name));
  if (hasCount && !each.isNew) button.append(element("small", {}, count(each.count)));
  Object.assign(button.dataset, { name: each.name, action: each.isNew ? "add" : "give" });
  button.style.setProperty("--class", colourOf(server, each.name));
  return button;
}

export function drawClasses(state) {
  const { server, typed, choice } = state;
  const listed = typed ? choices(state) : withNoClass(server, server.classes);
  $("aside").classList.toggle("many", server.classes.length > 16);
  fill($("#chips"), [listed, typed && choice], () => listed.map((each, place) => {
    const more = element("button", { className: "more", ariaLabel: `More for ${each.name || "no class"}`, hidden: !!each.isNew }, "⋯");
    Object.assign(more.dataset, { name: each.name, action: "more" });
    return element("div", { className: typed && place === choice ? "chosen" : "" }, chip(server, each, true), more);
  }));
  fill($("#viewer-chips"), server.classes, () => withNoClass(server, server.classes).map((each) => chip(server, each, false)));
}
