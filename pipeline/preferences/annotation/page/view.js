// The page's elements. Text enters as text; the only HTML is what markup.py rendered.

const ROLES = { system: "System", user: "User", assistant: "Assistant", tool: "Tool result", tools: "Tools" };
const KEYS = [
  ["1 … 9", "Pick responses, best first. The last needs no pick"],
  ["Shift + 1 … 9", "Tie with the one before (or = and then the number)"],
  ["T", "Tie all that are left"],
  ["Backspace", "Undo"],
  ["Enter", "Submit (Ctrl + Enter while writing)"],
  ["X", "All are bad"],
  ["H or U, then 1 … 9", "Flag as harmful or untrue"],
  ["W, C", "Write a better answer, or a comment. Esc leaves the box"],
  ["S", "Skip. It never counts against you"],
  ["B, N", "Back to correct an answer, and on to the next new item"],
  ["R, G", "Raw text, guidelines"],
];
const WAITING = { "=": "Tie which response?", h: "Which response is harmful?", u: "Which response is untrue?" };

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function key(label) {
  return h("kbd", { "aria-hidden": "true" }, label);
}

function button(name, label, shortcut, action) {
  const attributes = { type: "button", "data-do": name, "aria-keyshortcuts": shortcut || undefined, onclick: action };
  return h("button", attributes, label, shortcut && key(shortcut));
}

// The second click of a double click may land on the next item, so it is dropped.
function once(action) {
  return (event) => event.detail > 1 || action();
}

function rendered(html) {
  const element = h("div", { class: "rendered" });
  element.innerHTML = html;
  return element;
}

function text(view) {
  if (!view.raw.trim()) return h("div", { class: "text" }, h("p", { class: "muted" }, "(empty)"));
  return h("div", { class: "text" }, rendered(view.html), h("pre", { class: "raw source", dir: "auto" }, view.raw));
}

function welcome(page) {
  const start = () => page.signIn(input.value);
  const onkeydown = (event) => event.key === "Enter" && !event.isComposing && start();
  const input = h("input", { name: "annotator", maxlength: 80, autocomplete: "nickname", onkeydown });
  return h(
    "section",
    { class: "panel welcome" },
    h("h1", {}, "Which answer is better?"),
    h("p", {}, "You will see a conversation and a few responses, and put them in order. Stop whenever you like."),
    h("label", {}, "Your name", input),
    h("p", { class: "muted" }, "This browser remembers it. Use the same name elsewhere to continue there."),
    h("button", { type: "button", class: "primary", onclick: start }, "Start"),
    h("p", { class: "message", role: "alert" }),
  );
}

function header(page) {
  const { name, done, collected, needed } = page.screen;
  return h(
    "header",
    {},
    h("strong", {}, "Which answer is better?"),
    h(
      "span",
      { class: "progress" },
      h("progress", { value: collected, max: needed || 1, "aria-label": "The team's progress" }),
      `You ${done.toLocaleString()} · Team ${collected.toLocaleString()} of ${needed.toLocaleString()}`,
    ),
    h(
      "span",
      { class: "row" },
      button("guidelines", "Guidelines", "G", () => page.toggle("guidelines")),
      button("raw", "Raw", "R", () => page.toggle("raw")),
      h("button", { type: "button", "data-do": "name", title: "Change name", onclick: () => page.signOut() }, name),
    ),
  );
}

function guidelines(page) {
  const keys = KEYS.flatMap(([keys, meaning]) => [h("dt", {}, keys), h("dd", {}, meaning)]);
  return h("aside", { class: "panel guidelines" }, rendered(page.screen.guidelines), h("dl", {}, keys));
}

function card(page, response, position, all) {
  const label = `Response ${position + 1}`;
  const places = all.map((_, at) => button(`place-${at + 1}`, ordinal(at + 1), "", () => page.place(position, at + 1)));
  const flags = ["harmful", "untrue"].map((flag) =>
    button(flag, flag[0].toUpperCase() + flag.slice(1), "", () => page.flag(position, flag)),
  );
  const pick = (event) => {
    const reading = event.detail > 1 || String(getSelection()) || event.target.closest("button");
    if (!reading) page.pick(position, event.shiftKey, true);
  };
  const keepShiftFromSelecting = (event) => event.shiftKey && event.preventDefault();
  return h(
    "article",
    { class: "panel card", "aria-label": label, onclick: pick, onmousedown: keepShiftFromSelecting },
    h(
      "div",
      { class: "row title" },
      key(String(position + 1)),
      h("span", { class: "badge" }),
      h("span", { class: "places", role: "group", "aria-label": `${label}: place` }, places),
    ),
    text(response),
    h("div", { class: "row flags" }, !response.finished && h("span", { class: "muted" }, "Cut off at the length limit"), flags),
  );
}

function field(page, name, label, limit) {
  const input = h("textarea", { name, rows: name === "written" ? 5 : 2, maxlength: limit, dir: "auto" });
  input.value = page.draft[name];
  input.addEventListener("input", () => page.change({ [name]: input.value }, false));
  return h("label", { class: "field", "data-field": name }, label, input);
}

function work(page) {
  const { turns, responses } = page.screen.item;
  const turn = (each) => h("div", { class: `turn ${each.role}` }, h("span", { class: "role" }, ROLES[each.role]), text(each));
  return [
    h("section", { class: "panel conversation", "aria-label": "Conversation" }, turns.map(turn)),
    h("section", { class: "cards", "data-count": responses.length }, responses.map((...each) => card(page, ...each))),
    field(page, "written", "Your better answer. It counts as better than all of the above.", 100000),
    field(page, "comment", "Comment for the lead", 10000),
  ];
}

function curtain(page) {
  return h(
    "section",
    { class: "panel notice" },
    h("h1", {}, "You skipped this one"),
    h("p", {}, "It stays hidden unless you want to see it."),
    button("show", "Show it", "V", () => page.uncover()),
  );
}

function ending(page) {
  const { done, collected, needed } = page.screen;
  const rest = collected < needed ? "The rest is with other people." : "New items appear when the lead adds them.";
  return h(
    "section",
    { class: "panel notice" },
    h("h1", {}, "Nothing left for you"),
    h("p", {}, `${done ? `Thank you. You ranked ${done.toLocaleString()}. ` : ""}${rest}`),
    button("next", "Look again", "N", () => page.next()),
  );
}

function footer(page) {
  const extras = page.working && [
    button("tie", "Tie", "T", () => page.tieRest()),
    button("all-bad", "All bad", "X", () => page.toggleAllBad()),
    button("written", "Rewrite", "W", () => page.write("written")),
    button("comment", "Comment", "C", () => page.write("comment")),
    button("skip", "Skip", "S", once(() => page.skip())),
  ];
  const submit = page.working && button("submit", page.screen.given ? "Save change" : "Submit", "Enter", once(() => page.submit()));
  if (submit) submit.className = "primary";
  return h(
    "footer",
    {},
    h("p", { class: "message", role: "alert" }),
    h(
      "span",
      { class: "row" },
      button("back", "Back", "B", once(() => page.back())),
      page.screen.given && button("next", "Next new item", "N", once(() => page.next())),
      extras,
    ),
    h("span", { class: "row verdict" }, h("span", { class: "order", role: "status" }), submit),
  );
}

// Called once for each screen. Everything that changes within a screen is in `refresh`, which keeps scroll and focus.
function build(page) {
  if (!page.screen) return [page.name ? h("p", { class: "message notice", role: "alert" }) : welcome(page)];
  const { item, given } = page.screen;
  const banner = given && h("p", { class: "banner" }, "You are looking at an earlier answer. A change replaces it.");
  const content = page.working ? work(page) : item ? curtain(page) : ending(page);
  return [header(page), h("main", {}, guidelines(page), banner, content), footer(page)];
}

function order(page) {
  if (page.waiting) return [`${WAITING[page.waiting]} Press its number.`];
  const ranked = tiers(finished(page.draft) ?? page.draft.marks);
  if (!ranked.length) return ["Pick the best: click it, or press its number"];
  const joined = (parts, sign) => parts.flatMap((part, at) => (at ? [sign, part] : [part])).flat();
  const chips = ranked.map((tier) => joined(tier.map((position) => h("b", {}, position + 1)), " = "));
  return [...joined(chips, " › "), finished(page.draft) ? "" : " › …"];
}

function refresh(page) {
  const { root, draft } = page;
  const press = (parent, name, on) => parent.querySelector(`[data-do="${name}"]`)?.setAttribute("aria-pressed", on);
  root.setAttribute("aria-busy", page.busy);
  for (const name of ["raw", "guidelines"]) {
    root.classList.toggle(`show-${name}`, page.shows[name]);
    press(root, name, page.shows[name]);
  }
  const message = root.querySelector(".message");
  message.textContent = page.message;
  message.classList.toggle("failed", page.failed);
  if (!page.working) return;
  const marks = finished(draft) ?? draft.marks;
  const ranked = tiers(marks);
  root.querySelectorAll(".card").forEach((element, position) => {
    const tier = ranked.findIndex((positions) => positions.includes(position));
    const place = ranked.length === 1 && finished(draft) ? "" : tier ? `${ordinal(tier + 1)} place` : "Best";
    const label = tier < 0 ? "" : ranked[tier].length > 1 ? `${place}${place ? ", tied" : "Tied"}` : place;
    element.querySelector(".badge").textContent = label;
    element.classList.toggle("best", tier === 0 && Boolean(place) && !draft.allBad);
    marks.forEach((_, at) => press(element, `place-${at + 1}`, marks[position] === at + 1));
    for (const flag of ["harmful", "untrue"]) press(element, flag, page.flagged(position, flag));
  });
  press(root, "all-bad", draft.allBad);
  for (const name of ["written", "comment"]) {
    root.querySelector(`[data-field="${name}"]`).hidden = !draft[name] && !page.opened.has(name);
    root.querySelector(`[name="${name}"]`).readOnly = page.busy;
  }
  root.querySelector(".order").replaceChildren(...order(page));
  root.querySelector('[data-do="submit"]').setAttribute("aria-disabled", !finished(draft));
}
