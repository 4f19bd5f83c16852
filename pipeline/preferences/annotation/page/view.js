// The page's elements.

const THUMBS = { up: "Good", down: "Bad" };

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

function text(view) {
  if (!view.raw.trim()) return h("div", { class: "text" }, h("p", { class: "muted" }, "(empty)"));
  return h("div", { class: "text" }, rendered(view.html), rendered(view.raw_html, "source"));
}

// A labelled box and its button. Enter in the box presses the button.
function prompt(label, attributes, verb, action) {
  const press = () => action(input.value);
  const input = h("input", { ...attributes, onkeydown: (event) => event.key === "Enter" && !event.isComposing && press() });
  return [h("label", {}, label, input), h("button", { type: "button", class: "primary", onclick: press }, verb)];
}

function welcome(page) {
  const name = { name: "annotator", maxlength: 80, autocomplete: "nickname", dir: "auto" };
  return h(
    "section",
    { class: "panel welcome" },
    h("h1", {}, "Which answer is better?"),
    h("p", {}, "You will see a conversation and a few responses, and put them in order. Stop whenever you like."),
    prompt("Your name", name, "Start", (typed) => page.join(typed)),
    h("p", { class: "message", role: "alert" }),
    h(
      "details",
      { class: "returning" },
      h("summary", {}, "Have you worked here before?"),
      prompt("Paste your own link", { name: "link", autocomplete: "off" }, "Continue", (typed) => page.useLink(typed)),
    ),
  );
}

function header(page) {
  const { name, done, team, item } = page.screen;
  const marked = page.working && item.responses.some((response) => response.marked);
  return h(
    "header",
    {},
    h("strong", {}, page.lone ? "Is this answer good?" : "Which answer is better?"),
    h(
      "span",
      { class: "counts" },
      team && h("progress", { value: team.collected, max: team.needed || 1, "aria-label": "The team's progress" }),
      `You ${done.toLocaleString()}`,
      team && ` · Team ${team.collected.toLocaleString()} of ${team.needed.toLocaleString()}`,
    ),
    h(
      "span",
      { class: "row" },
      marked && button("difference", "Next difference", "D", () => showNextDifference(page.root)),
      button("guidelines", "Guidelines", "G", () => page.toggle("guidelines")),
      button("raw", "Raw", "R", () => page.toggle("raw")),
      button("account", h("bdi", {}, name), "", () => page.toggle("account")),
    ),
  );
}

function account(page) {
  const link = page.connection.linkFor(page.token);
  if (!link) return h("aside", { class: "panel account" }, "The notebook's cell sets your name.");
  const input = h("input", { name: "own-link", readonly: "", value: link, onfocus: () => input.select() });
  return h(
    "aside",
    { class: "panel account" },
    h("label", {}, "Your own link. Keep it, to continue in another browser. Whoever has it answers as you.", input),
    page.connection.role === "shared" &&
      h(
        "span",
        { class: "row" },
        button("name", "Change name", "", () => page.signOut()),
        button("sign-out", "Sign out", "", () => page.signOut("", true)),
        h("span", { class: "muted" }, "After signing out, you need this link to come back."),
      ),
  );
}

function guidelines(page) {
  const keys = KEYS.flatMap(([keys, meaning]) => [h("b", {}, keys), h("span", {}, meaning)]);
  const hint = h("p", { class: "muted" }, "Press your name above for your own link, which you need on another device.");
  const advice = h("div", {}, rendered(page.screen.guidelines.html), page.token && hint);
  return h("aside", { class: "panel guidelines" }, advice, h("div", { class: "keys" }, keys));
}

function foldButton(page, shortcut) {
  const labels = [h("span", { class: "when-folded" }, "Show all"), h("span", { class: "when-open" }, "Fold")];
  const fold = button("fold", labels, shortcut, () => toggleFold(page.root, fold.closest(".panel")));
  fold.setAttribute("aria-expanded", false);
  return fold;
}

// A click ranks, unless it selects text, ends a selection, or works something inside the response.
function pickOnClick(page, position) {
  let selecting = false;
  return {
    onmousedown(event) {
      if (event.shiftKey) event.preventDefault();
      const onScrollbar = event.target.clientWidth > 0 && event.offsetX > event.target.clientWidth;
      selecting = onScrollbar || (!event.shiftKey && Boolean(String(getSelection())));
    },
    onclick(event) {
      const reading = event.detail > 1 || selecting || String(getSelection()) || event.target.closest("button, summary");
      if (reading || page.busy) return;
      page.pick(position, event.shiftKey, true);
      page.clicked = page.undo.at(-1);
    },
  };
}

function card(page, response, position, all) {
  const label = `Response ${position + 1}`;
  const places = all.map((_, at) => button(`place-${at + 1}`, ordinal(at + 1), "", () => page.place(position, at + 1)));
  const thumbs = [button("up", "Good", "Y", () => page.giveThumb("up")), button("down", "Bad", "X", () => page.giveThumb("down"))];
  const flags = ["harmful", "untrue"].map((flag) =>
    button(flag, flag[0].toUpperCase() + flag.slice(1), "", () => page.flag(position, flag)),
  );
  return h(
    "article",
    { class: response.marked ? "panel card twin" : "panel card", "aria-label": label, ...(!page.lone && pickOnClick(page, position)) },
    h(
      "div",
      { class: "row title" },
      key(String(position + 1)),
      h("span", { class: "badge" }),
      h("span", { class: "places", role: "group", "aria-label": `${label}: ${page.lone ? "thumb" : "place"}` }, page.lone ? thumbs : places),
    ),
    h("div", { class: "pane" }, text(response)),
    !response.finished && h("span", { class: "muted cut-off" }, "Cut off at the length limit"),
    h("div", { class: "row flags" }, foldButton(page, "F"), flags),
  );
}

function field(page, name, label) {
  const input = h("textarea", { name, rows: name === "written" ? 4 : 2, dir: "auto" });
  input.addEventListener("input", () => page.change({ [name]: input.value }, false));
  return h("label", { class: "field" }, label, input);
}

function work(page) {
  const { turns, responses } = page.screen.item;
  const turn = (each) => h("div", { class: `turn ${each.role}` }, h("span", { class: "role" }, ROLES[each.role] ?? each.role), text(each));
  const conversation = [h("div", { class: "pane" }, turns.map(turn)), foldButton(page, "")];
  const layout = { class: responses.some(isLong) ? "cards long" : "cards", "data-count": responses.length };
  return [
    h("section", { class: "panel conversation", "aria-label": "Conversation" }, conversation),
    h("section", layout, responses.map((...each) => card(page, ...each))),
    field(page, "written", "Your better answer. It counts as better than all of the above."),
    field(page, "comment", "Comment for the lead"),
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
  const { done, team, paused } = page.screen;
  const open = team.collected < team.needed ? "The rest needs other people." : "New items appear when the lead adds them.";
  const rest = paused ? "The lead has paused your work." : open;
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
    !page.lone && button("tie", "Tie", "T", () => page.tieRest()),
    !page.lone && button("all-bad", "All bad", "X", () => page.toggleAllBad()),
    button("written", "Rewrite", "W", () => page.write("written")),
    button("comment", "Comment", "C", () => page.write("comment")),
    button("skip", "Skip", "S", once(() => page.skip())),
  ];
  const { given } = page.screen;
  const submit = page.working && button("submit", given && !given.skipped ? "Save change" : "Submit", "Enter", once(() => page.submit()));
  if (submit) submit.className = "primary";
  return h(
    "footer",
    {},
    h(
      "span",
      { class: "row actions" },
      button("back", "Back", "B", once(() => page.back())),
      given && button("next", h("span", {}, "Next", h("span", { class: "wide" }, " new item")), "N", once(() => page.next())),
      extras,
    ),
    h(
      "span",
      { class: "row news" },
      h("p", { class: "message", role: "alert" }),
      button("undo-skip", "Undo skip", "Z", once(() => page.undoSkip())),
    ),
    h("span", { class: "row verdict" }, h("span", { class: "order", role: "status" }), submit),
  );
}

// Called once for each screen. Everything that changes within a screen is in `refresh`, which keeps scroll and focus.
function build(page) {
  if (!page.screen) return [page.signedIn ? h("p", { class: "message notice", role: "alert" }) : welcome(page)];
  const content = page.working ? work(page) : page.screen.item ? curtain(page) : ending(page);
  return [header(page), h("div", { class: "banners" }), h("main", {}, account(page), guidelines(page), content), footer(page)];
}

function chips(marks) {
  const joined = (parts, sign) => parts.flatMap((part, at) => (at ? [sign, part] : [part])).flat();
  return joined(tiers(marks).map((tier) => joined(tier.map((position) => h("b", {}, position + 1)), " = ")), " › ");
}

function order(page) {
  if (page.waiting) return [`${WAITING[page.waiting]} Press its number.`];
  if (page.lone) return [THUMBS[thumbOf(page.draft)] ?? "Good or bad? Press Y or X"];
  const ranks = finished(page.draft);
  const shown = chips(ranks ?? page.draft.marks);
  return shown.length ? [...shown, ranks ? "" : " › …"] : ["Pick the best: click it, or press its number"];
}

function conflictBanner(page) {
  const { given } = page.screen;
  const extras = [given?.all_bad && !given.thumb && "all bad", given?.flags.length && "flags", given?.written && "a better answer", given?.comment && "a comment"];
  const summary = [h("span", { class: "order" }, THUMBS[given?.thumb] ?? chips(given?.ranks ?? [])), extras.filter(Boolean).map((extra) => `, ${extra}`).join("")];
  return h(
    "p",
    { class: "banner conflict" },
    h("span", {}, given && !given.skipped ? ["Elsewhere you saved ", ...summary, "."] : "Elsewhere you skipped this item.", " The work below is not saved."),
    button("discard", "Keep what is saved", "", () => page.discard()),
    button("overwrite", "Replace it with this", "", () => page.overwrite()),
  );
}

// What the person must know about the state of their work, each with a name that says when to draw it anew.
function banners(page) {
  const note = (...parts) => h("p", { class: "banner" }, ...parts);
  const { given } = page.screen;
  const other = page.otherWork;
  const shown = {};
  if (page.conflict) shown.conflict = conflictBanner(page);
  else if (page.working && given?.skipped) shown.skipped = note("This counts as skipped until you submit an answer.");
  else if (page.working && given && page.changed) {
    shown.changed = note(h("span", {}, "Your changes are not saved yet."), button("discard", "Discard them", "", () => page.discard()));
  } else if (page.working && given) shown.saved = note("This is your saved answer. You can change it.");
  if (other) {
    const state = other.key ? "Your answer to another item is not confirmed." : "You have unsent work on another item.";
    shown[other.ticket] = note(h("span", {}, state), button("open", "Open it", "", () => page.open(page.otherWork ?? other)));
  }
  if (page.memory.holdsOnlyCopy) shown.volatile = note("This browser cannot store drafts. Submit before you reload or close the tab.");
  return shown;
}

function refresh(page) {
  const { root, draft } = page;
  const press = (parent, name, on) => parent.querySelector(`[data-do="${name}"]`)?.setAttribute("aria-pressed", on);
  root.setAttribute("aria-busy", page.busy);
  for (const name of Object.keys(page.shows)) {
    root.classList.toggle(`show-${name}`, page.shows[name]);
    press(root, name, page.shows[name]);
  }
  const message = root.querySelector(".message");
  message.textContent = page.message;
  message.classList.toggle("failed", page.failed);
  if (!page.screen) return;
  root.querySelector('[data-do="undo-skip"]').hidden = !page.skipToUndo;
  const [notes, shown] = [root.querySelector(".banners"), banners(page)];
  if (notes.dataset.shown !== String(Object.keys(shown))) notes.replaceChildren(...Object.values(shown));
  notes.dataset.shown = Object.keys(shown);
  if (!page.working) return;
  const marks = finished(draft) ?? draft.marks;
  const ranked = tiers(marks);
  root.querySelectorAll(".card").forEach((element, position) => {
    const tier = ranked.findIndex((positions) => positions.includes(position));
    const place = ranked.length === 1 && finished(draft) ? "" : tier ? ordinal(tier + 1) : "Best";
    const label = tier < 0 ? "" : ranked[tier].length > 1 ? `${place}${place ? ", tied" : "Tied"}` : place;
    element.querySelector(".badge").textContent = page.lone ? "" : label;
    element.classList.toggle("best", page.lone ? draft.thumb === "up" : tier === 0 && Boolean(place) && !draft.allBad);
    for (const thumb of Object.keys(THUMBS)) press(element, thumb, thumbOf(draft) === thumb);
    marks.forEach((_, at) => press(element, `place-${at + 1}`, marks[position] === at + 1));
    for (const flag of ["harmful", "untrue"]) press(element, flag, page.flagged(position, flag));
  });
  press(root, "all-bad", draft.allBad);
  for (const name of ["written", "comment"]) {
    const input = root.querySelector(`[name="${name}"]`);
    if (input.value !== draft[name]) input.value = draft[name];
    if (draft[name]) page.opened.add(name);
    input.readOnly = page.busy;
    input.parentElement.hidden = !page.opened.has(name);
  }
  root.querySelector("footer .order").replaceChildren(...order(page));
  root.querySelector('[data-do="submit"]').setAttribute("aria-disabled", !finished(draft));
}
