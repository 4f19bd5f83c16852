// The page's state, its keys, and its conversation with desk.py.

const REPLY_SECONDS = 45; // longer than the store waits for a lock
const NO_REPLY = "The server does not answer. Try again, or reload: your work on this item is kept.";

// A browser may forbid storage. The page then works without remembering.
function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(`align.${name}`));
  } catch {
    return null;
  }
}

function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(`align.${name}`);
    else localStorage.setItem(`align.${name}`, JSON.stringify(value));
  } catch {}
}

// randomUUID exists only under HTTPS and on localhost.
function randomKey() {
  return [...crypto.getRandomValues(new Uint32Array(4))].map((part) => part.toString(16)).join("-");
}

class Page {
  constructor(model, root) {
    Object.assign(this, { model, root, screen: null, name: recall("name"), busy: false, message: "", failed: false });
    this.shows = { raw: false, guidelines: false };
    this.replies = new Map();
    this.clock = { seconds: 0, since: performance.now(), renewed: performance.now() };
  }

  get working() {
    return Boolean(this.screen?.item) && !this.covered;
  }

  receive = (reply) => this.replies.get(reply.id)?.(reply);

  ask(request) {
    const id = randomKey();
    return new Promise((resolve) => {
      const timer = setTimeout(() => this.receive({ id, error: NO_REPLY }), REPLY_SECONDS * 1000);
      this.replies.set(id, (reply) => {
        clearTimeout(timer);
        this.replies.delete(id);
        resolve(reply);
      });
      try {
        this.model.send({ id, name: this.name, ...request });
      } catch {
        this.receive({ id, error: NO_REPLY });
      }
    });
  }

  tell(message, failed = false) {
    Object.assign(this, { message, failed });
    refresh(this);
  }

  // The screen changes only on the kernel's word, which for a submission comes after it is stored.
  async go(request, { during = "", done = "", failure = "" } = {}) {
    if (this.busy) return false;
    this.busy = true;
    this.tell(during);
    const reply = await this.ask(request);
    this.busy = false;
    if (reply.error) {
      this.tell(failure + reply.error, true);
      return false;
    }
    if (request.action === "submit") remember(`draft.${this.screen.item.draft}`, null);
    this.message = done;
    this.show(reply);
    return true;
  }

  show(screen) {
    const { item, given } = screen;
    Object.assign(this, { screen, name: screen.name, covered: Boolean(given?.skipped), waiting: null });
    Object.assign(this, { undo: [], opened: new Set() });
    this.clock = { seconds: 0, since: performance.now(), renewed: performance.now() };
    const { ranks, all_bad: allBad = false, flags = [], written = "", comment = "" } = given ?? {};
    const fresh = item && { marks: ranks ?? item.responses.map(() => null), allBad, flags, written, comment, key: null };
    this.draft = (item && !given && recall(`draft.${item.draft}`)) || fresh;
    // The first pick on an earlier answer starts the ranking afresh.
    this.restart = Boolean(given);
    remember("name", this.name);
    this.draw();
    if (this.root.getBoundingClientRect().top < 0) this.root.scrollIntoView();
  }

  draw() {
    // In a notebook, the focus is taken only from inside the widget, never from a cell that is being edited.
    const ours = this.root.contains(document.activeElement) || document.activeElement === document.body;
    this.root.replaceChildren(...build(this));
    refresh(this);
    if (ours) (this.root.querySelector("input") ?? this.root).focus({ preventScroll: true });
  }

  async signIn(name) {
    if (this.busy) return;
    this.name = name;
    if (!(await this.next())) this.name = null;
    else if (!this.screen.done) this.toggle("guidelines", true);
  }

  signOut() {
    if (this.busy) return;
    remember("name", null);
    this.message = "";
    this.askName();
  }

  askName() {
    Object.assign(this, { name: null, screen: null });
    this.draw();
  }

  next() {
    return this.go({ action: "next" }, { during: this.screen ? "" : "Loading…" });
  }

  back() {
    return this.go({ action: "back", item: this.screen.item?.number });
  }

  uncover() {
    if (!this.covered) return;
    this.covered = false;
    this.draw();
  }

  toggle(name, on = !this.shows[name]) {
    this.shows[name] = on;
    refresh(this);
    if (on && name === "guidelines") this.root.scrollIntoView();
  }

  // A changed answer is a new submission. An unchanged one keeps its key, so sending it again stores nothing twice.
  change(fields, undoable = true) {
    if (this.busy) return;
    const { marks, allBad, flags } = this.draft;
    if (undoable) this.undo.push({ marks, allBad, flags });
    this.draft = { ...this.draft, key: null, ...fields };
    if (fields.marks) this.restart = false;
    if (!this.screen.given) remember(`draft.${this.screen.item.draft}`, this.draft);
    this.tell("");
  }

  pick(position, tie, toggles = false) {
    const marks = this.restart ? this.draft.marks.map(() => null) : this.draft.marks;
    const again = toggles && !tie && marks[position] !== null;
    this.change({ marks: again ? withPlace(marks, position, null) : withPick(marks, position, tie) });
  }

  place(position, place) {
    const { marks } = this.draft;
    this.change({ marks: withPlace(marks, position, marks[position] === place ? null : place) });
  }

  // On a ranking that is complete, there is no rest, so it ties them all.
  tieRest() {
    const { marks } = this.draft;
    const open = marks.filter((mark) => mark === null).length;
    this.change({ marks: open > 1 ? withRestTied(marks) : marks.map(() => 1) });
  }

  toggleAllBad() {
    this.change({ allBad: !this.draft.allBad });
  }

  flagged(position, flag) {
    return this.draft.flags.some(([at, name]) => at === position && name === flag);
  }

  flag(position, flag) {
    const others = this.draft.flags.filter(([at, name]) => at !== position || name !== flag);
    this.change({ flags: this.flagged(position, flag) ? others : [...others, [position, flag]] });
  }

  takeBack() {
    this.change(this.undo.pop() ?? { marks: this.draft.marks.map(() => null) }, false);
  }

  write(name) {
    this.opened.add(name);
    refresh(this);
    const input = this.root.querySelector(`[name="${name}"]`);
    input.scrollIntoView({ block: "center" });
    input.focus({ preventScroll: true });
  }

  // Time in a hidden tab is not time spent on the item.
  tick = (event) => {
    const now = performance.now();
    const wasHidden = event && !document.hidden;
    if (!wasHidden) this.clock.seconds += (now - this.clock.since) / 1000;
    this.clock.since = now;
  };

  send(answer, done) {
    this.tick();
    const { flags, comment } = this.draft;
    const whole = { flags, comment, seconds: this.clock.seconds, ...answer };
    const words = { during: "Saving…", done, failure: "Not confirmed. " };
    return this.go({ action: "submit", item: this.screen.item.number, answer: whole }, words);
  }

  async submit() {
    if (this.busy) return;
    const ranks = finished(this.draft);
    if (!ranks) return this.tell("Rank the responses first. T ties those that are left.");
    const { allBad, written } = this.draft;
    this.draft.key ??= randomKey();
    if (await this.send({ ranks, all_bad: allBad, written, key: this.draft.key }, "Saved.")) {
      if (this.screen.done === 1) this.toggle("guidelines", false);
    }
  }

  skip() {
    if (this.busy) return;
    this.draft.key = null;
    this.send({ skipped: true, key: randomKey() }, "Skipped.");
  }

  // Reading and typing keep the item; a tab that is only left open does not.
  active = () => {
    if (!this.working || performance.now() - this.clock.renewed < this.screen.renew_seconds * 1000) return;
    this.clock.renewed = performance.now();
    this.ask({ action: "renew" });
  };

  actionFor(event) {
    const command = event.ctrlKey || event.metaKey;
    if (event.target.matches("textarea")) {
      if (event.key === "Escape") return () => this.root.focus({ preventScroll: true });
      return event.key === "Enter" && command ? () => this.submit() : null;
    }
    if (command || event.altKey) return null;
    if (event.key === "Enter" && event.target.matches("button")) return () => event.target.click();
    const name = event.key.toLowerCase();
    const always = {
      g: () => this.toggle("guidelines"),
      "?": () => this.toggle("guidelines"),
      r: () => this.toggle("raw"),
      b: () => this.back(),
      n: () => this.next(),
      v: () => this.uncover(),
    };
    if (!this.working) return always[name];
    const waiting = this.waiting;
    const wait = (next) => () => {
      this.waiting = next;
      refresh(this);
    };
    // Keys are taken by their place, since Shift changes the character, and on some keyboards digits need Shift.
    const digit = /^[1-9]$/.test(name) ? name : event.code.match(/^Digit([1-9])$/)?.[1];
    if (digit && digit <= this.draft.marks.length) {
      return () => {
        this.waiting = null;
        if (waiting === "h" || waiting === "u") this.flag(digit - 1, waiting === "h" ? "harmful" : "untrue");
        else this.pick(digit - 1, waiting === "=" || (event.shiftKey && name !== digit));
      };
    }
    if (name in WAITING) return wait(waiting === name ? null : name);
    if (waiting && name !== "shift") return wait(null);
    return {
      ...always,
      enter: () => this.submit(),
      backspace: () => this.takeBack(),
      t: () => this.tieRest(),
      x: () => this.toggleAllBad(),
      w: () => this.write("written"),
      c: () => this.write("comment"),
      s: () => this.skip(),
    }[name];
  }

  keydown = (event) => {
    this.active();
    // JupyterLab cancels a line break that is typed inside a cell, if it hears of the key.
    if (event.target.matches("input, textarea")) event.stopPropagation();
    const action = this.screen && !event.isComposing && this.actionFor(event);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    if (!event.repeat) action(); // a key that is held down must not answer the next item too
  };
}

function render({ model, el }) {
  // The attribute keeps JupyterLab's own shortcuts, such as X for cutting the cell, out of the widget.
  const root = h("div", { class: "align", tabindex: 0, "data-lm-suppress-shortcuts": "true" });
  const page = new Page(model, root);
  const ended = new AbortController();
  const on = (target, name, listener) => target.addEventListener(name, listener, { signal: ended.signal });
  const alone = "voila" in document.body.dataset;
  root.classList.toggle("alone", alone);
  on(alone ? document : root, "keydown", page.keydown);
  on(document, "visibilitychange", page.tick);
  for (const name of ["pointermove", "pointerdown", "wheel"]) on(root, name, page.active);
  // After a click, Enter must submit, and not press that button again.
  on(root, "click", (event) => {
    if (event.detail && page.screen && !document.activeElement.matches("textarea")) root.focus({ preventScroll: true });
  });
  model.on("msg:custom", page.receive);
  el.append(root);
  page.draw();
  if (page.name) page.next().then((loaded) => loaded || page.askName());
  else requestAnimationFrame(() => alone && root.querySelector("input")?.focus());
  return () => {
    ended.abort();
    model.off("msg:custom", page.receive);
  };
}

export default { render };
