// What each key does.

const KEYS = [
  ["1 … 9", "Pick responses, best first. The last needs no pick"],
  ["Shift + 1 … 9", "Tie with the one before (or = and then the number)"],
  ["T", "Tie all that are left"],
  ["Backspace", "Undo"],
  ["Enter", "Submit (Ctrl + Enter while writing)"],
  ["X", "All are bad"],
  ["Y, X", "A single response is good, or bad"],
  ["H or U, then 1 … 9", "Flag as harmful or untrue"],
  ["W, C", "Write a better answer, or a comment. Esc leaves the box"],
  ["S, Z", "Skip, and undo the skip"],
  ["B, N", "Back to correct an answer, and on to the next new item"],
  ["↓, ↑, F, D", "Scroll all responses, unfold them, go to the next difference"],
  ["R, G", "Raw text, guidelines"],
];
const WAITING = { "=": "Tie which response?", h: "Which response is harmful?", u: "Which response is untrue?" };

// A key that types no Latin letter, as on a Russian or Arabic keyboard, is known by its place.
function keyName(event) {
  const name = event.key.toLowerCase();
  const place = event.code.match(/^Key([A-Z])$/)?.[1].toLowerCase();
  return place && !/^[a-z=?]$/.test(name) ? place : name;
}

function hasCommand(event) {
  return event.ctrlKey || event.metaKey;
}

function actionFor(page, event) {
  const name = keyName(event);
  if (event.target.matches("input, textarea")) {
    if (name === "escape") return () => page.root.focus({ preventScroll: true });
    return name === "enter" && hasCommand(event) && page.working ? () => page.submit() : null;
  }
  if (hasCommand(event) || event.altKey) return null;
  if (["enter", " "].includes(name) && event.target.matches("button, summary")) return () => event.target.click();
  if (event.key in SCROLL_KEYS) {
    const direction = event.key === " " && event.shiftKey ? -1 : 1;
    return () => scrollPanes(page.root, direction * SCROLL_KEYS[event.key]);
  }
  const always = {
    g: () => page.toggle("guidelines"),
    "?": () => page.toggle("guidelines"),
    r: () => page.toggle("raw"),
    b: () => page.back(),
    n: () => page.next(),
    v: () => page.uncover(),
    z: () => page.undoSkip(),
  };
  if (!page.working) return always[name];
  const { waiting } = page;
  const wait = (next) => () => {
    page.waiting = next;
    refresh(page);
  };
  // Digits are taken by their place too, since Shift changes the character, and on some keyboards digits need Shift.
  const digit = /^[1-9]$/.test(name) ? name : event.code.match(/^Digit([1-9])$/)?.[1];
  if (digit && digit <= page.draft.marks.length) {
    return () => {
      page.waiting = null;
      if (waiting === "h" || waiting === "u") page.flag(digit - 1, waiting === "h" ? "harmful" : "untrue");
      else page.pick(digit - 1, waiting === "=" || (event.shiftKey && name !== digit));
    };
  }
  if (name in WAITING) return wait(waiting === name ? null : name);
  if (waiting && name !== "shift") return wait(null);
  return {
    ...always,
    enter: () => page.submit(),
    backspace: () => page.takeBack(),
    t: () => page.tieRest(),
    x: () => page.toggleAllBad(),
    y: () => page.giveThumb("up"),
    w: () => page.write("written"),
    c: () => page.write("comment"),
    s: () => page.skip(),
    f: () => toggleFold(page.root),
    d: () => showNextDifference(page.root),
  }[name];
}

function onKey(page, event) {
  page.active();
  const action = page.screen && event.key && !event.isComposing && actionFor(page, event);
  if (!action) return;
  event.preventDefault();
  event.stopPropagation();
  // A key that is held down must not answer the next item too.
  if (!event.repeat || (event.key in SCROLL_KEYS && !event.target.matches("button, summary"))) action();
}
