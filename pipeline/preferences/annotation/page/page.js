// The page's state, and its conversation with session.py.
//
// A connection comes from served.js or notebook.js. It has:
//   project, role   the store's id, and "person" if the page was opened for one person, else "shared"
//   ask(request, token)   resolves to the reply. If there is none in time, the reply is { error, retry: true }
//   linkFor(token)  that person's own link

const REPLY_SECONDS = 15;
const RETRY_SECONDS = 2;
const SENT_KEYS = 100; // the most that a request may list
const UNCONFIRMED = "This answer is not confirmed yet. Submit it again.";
const FIELDS = { written: "better answer", comment: "comment" };

class Page {
  constructor(connection, root) {
    Object.assign(this, { connection, root, memory: new Memory(connection.project), screen: null });
    Object.assign(this, { busy: false, message: "", failed: false, attempt: null, skips: [] });
    this.token = connection.role === "person" ? null : this.memory.get("token");
    this.shows = { raw: false, guidelines: false, account: false };
    this.clock = { seconds: 0, since: performance.now(), renewed: performance.now() };
  }

  get signedIn() {
    return Boolean(this.token) || this.connection.role === "person";
  }

  get working() {
    return Boolean(this.screen?.item) && !this.covered;
  }

  // The store holds an answer that this draft's author has not seen.
  get conflict() {
    return this.working && this.draft.seen !== (this.screen.given?.version ?? null);
  }

  get lone() {
    return this.screen.item?.responses.length === 1;
  }

  get changed() {
    return !sameAnswer(this.draft, this.savedDraft());
  }

  get otherWork() {
    return this.memory.drafts(this.screen.name).find((draft) => !draft.skipped && draft.ticket !== this.screen.item?.ticket);
  }

  tell(message, failed = false) {
    Object.assign(this, { message, failed });
    refresh(this);
  }

  // Talking to the server

  // The screen changes only on the server's word, which for a submission comes after it is stored. While the server is
  // out of reach the request is repeated, until it gets through or the person does something else.
  async go(request, { during = "", failure = "" } = {}) {
    if (this.busy) return null;
    const attempt = (this.attempt = {});
    const unconfirmed = this.screen ? this.memory.drafts(this.screen.name).flatMap((draft) => draft.sent.toReversed()) : [];
    const sent = request.sent ?? [...(request.key ? [request.key] : []), ...unconfirmed];
    const whole = { ...request, sent: sent.slice(0, SENT_KEYS) };
    this.busy = true;
    this.tell(during);
    let reply = await this.connection.ask(whole, this.token);
    this.busy = false;
    while (reply.retry) {
      this.tell(`${failure}${reply.error} Trying again…${this.assurance()}`, true);
      await new Promise((resolve) => setTimeout(resolve, RETRY_SECONDS * 1000));
      if (attempt === this.attempt) reply = await this.connection.ask(whole, this.token);
      if (attempt !== this.attempt) return null;
    }
    if (reply.error) this.tell(`${failure}${reply.error}${failure && !reply.newer ? this.assurance() : ""}`, true);
    return reply;
  }

  assurance() {
    if (this.memory.holdsOnlyCopy) return " This browser cannot store your work, so keep this tab open.";
    return this.working && this.changed ? " Your work is kept in this browser." : "";
  }

  async visit(request, words) {
    const reply = await this.go(request, words);
    if (reply && !reply.error) this.show(reply, request.action);
    return reply;
  }

  next() {
    return this.visit({ action: "next" });
  }

  back() {
    return this.visit({ action: "back", item: this.screen.item?.ticket });
  }

  async open(draft) {
    const reply = await this.visit({ action: "open", item: draft.ticket });
    if (!reply?.gone) return;
    this.memory.drop(draft);
    this.tell("The item of your unsent work is no longer in this project.", true);
  }

  // Signing in

  async start() {
    this.draw();
    if (!this.signedIn) return;
    const reply = await this.visit({ action: "next" }, { during: "Loading…" });
    if (reply?.refused && this.token) return this.signOut(reply.error);
    const latest = this.screen && this.memory.drafts(this.screen.name).find((draft) => !draft.skipped);
    if (latest && latest.ticket !== this.screen.item?.ticket) await this.open(latest);
  }

  // The key is kept before it is sent, so that this browser can claim the name again if the reply is lost.
  async join(name) {
    const key = this.memory.get("key") ?? randomKey();
    this.memory.set("key", key);
    const reply = await this.go({ action: "join", name: name.toWellFormed(), browser_key: key });
    if (reply?.taken) this.root.querySelector(".returning").open = true;
    if (reply?.token) this.signIn(reply.token);
  }

  useLink(text) {
    const token = text.trim().match(/(?:^|token=)([\w-]{16,})(?:$|[&#])/)?.[1];
    if (token) this.signIn(token);
    else this.tell("That is not a whole link. It ends in token= and a row of letters.", true);
  }

  signIn(token) {
    if (this.busy) return;
    this.token = token;
    if (!this.memory.set("token", token)) this.connection.withoutMemory?.(token);
    this.start();
  }

  // With `forget`, the browser can no longer take its names back by typing them.
  signOut(reason = "", forget = false) {
    if (this.busy) return;
    this.memory.set("token", null);
    if (forget) this.memory.set("key", null);
    Object.assign(this, { token: null, screen: null, attempt: null, skips: [], message: reason, failed: Boolean(reason) });
    this.shows.account = false;
    this.draw();
  }

  // Screens

  show(screen, action) {
    const { item, given, guidelines, name } = screen;
    const skipIsNew = given?.sent && action !== "unskip";
    Object.assign(this, { screen, covered: Boolean(given?.skipped && (action === "back" || skipIsNew)), waiting: null });
    Object.assign(this, { undo: [], opened: new Set(), draft: null, message: "", failed: false });
    if (item) this.restoreDraft();
    this.clock = { seconds: this.draft?.seconds ?? 0, since: performance.now(), renewed: performance.now() };
    if (this.memory.get(`read.${name}`) !== guidelines.version) this.shows.guidelines = true;
    this.draw();
  }

  draw() {
    // In a notebook, the focus is taken only from inside the widget, never from a cell that is being edited.
    const ours = this.root.contains(document.activeElement) || document.activeElement === document.body;
    this.root.replaceChildren(...build(this));
    refresh(this);
    this.panes?.disconnect();
    this.panes = watchPanes(this.root);
    showLastTurn(this.root);
    if (ours) (this.root.querySelector('[name="annotator"]') ?? this.root).focus({ preventScroll: true });
  }

  uncover() {
    if (!this.covered) return;
    this.covered = false;
    this.draw();
  }

  toggle(name, on = !this.shows[name]) {
    this.shows[name] = on;
    if (name === "guidelines" && !on) this.memory.set(`read.${this.screen.name}`, this.screen.guidelines.version);
    refresh(this);
    if (on && name !== "raw") this.root.querySelector("main").scrollTop = 0;
  }

  // Drafts

  savedDraft() {
    const { item, given, name } = this.screen;
    const about = { name, ticket: item.ticket, seen: given?.version ?? null, key: null, sent: [], skipped: false, at: Date.now() };
    return { ...answerFrom(given, item.responses.length), ...about };
  }

  restoreDraft() {
    const { item, given, name } = this.screen;
    const stored = this.memory.drafts(name).find((draft) => draft.ticket === item.ticket);
    this.draft = this.savedDraft();
    if (stored && given && !given.skipped && sameAnswer(stored, this.draft)) {
      this.memory.drop(stored);
      if (stored.key) this.message = "This answer was saved.";
    } else if (stored) {
      this.draft = stored;
      // What the store holds is this draft's own earlier submission or skip, so it is no conflict.
      if (given?.sent) this.rebase();
      this.keep({ skipped: this.covered });
      if (!this.changed && this.conflict) this.rebase();
      if (this.draft.key && !this.conflict) Object.assign(this, { message: UNCONFIRMED, failed: true });
    }
    this.known = this.memory.stored(this.draft)?.revision;
    this.restart = Boolean(given) && !this.changed; // the first pick on a saved answer starts the ranking afresh
  }

  rebase() {
    this.memory.drop(this.draft);
    this.draft = { ...this.draft, seen: this.screen.given?.version ?? null, key: null, sent: [] };
  }

  keep(fields) {
    this.draft = { ...this.draft, ...fields };
    if (this.changed || this.draft.sent.length) this.memory.keep({ ...this.draft, revision: randomKey() });
    else this.memory.drop(this.draft);
    this.known = this.memory.stored(this.draft)?.revision;
  }

  // Takes over what another tab has done to this draft, so that neither overwrites the other's typing.
  follow = () => {
    if (!this.screen?.item || this.busy) return;
    const stored = this.memory.stored(this.draft);
    if (stored?.revision === this.known) return;
    Object.assign(this, { known: stored?.revision, draft: stored ?? this.savedDraft(), undo: [], attempt: null });
    this.tell(this.draft.key ? UNCONFIRMED : "", Boolean(this.draft.key));
  };

  // Once the store has the answer. What another tab has typed meanwhile stays.
  dropDraft() {
    if (this.memory.stored(this.draft)?.revision === this.known) this.memory.drop(this.draft);
  }

  // A changed answer is a new submission. An unchanged one keeps its key.
  change(fields, undoable = true) {
    if (this.busy) return;
    const before = Object.fromEntries(Object.keys(fields).map((name) => [name, this.draft[name]]));
    if (undoable) this.undo.push({ fields: before, restart: this.restart });
    if (fields.marks) this.restart = false;
    this.attempt = null;
    this.tick();
    this.keep({ ...fields, key: null, skipped: false, seconds: this.clock.seconds, at: Date.now() });
    this.tell("");
  }

  takeBack() {
    if (this.busy) return;
    const { fields, restart } = this.undo.pop() ?? { fields: { marks: this.draft.marks.map(() => null), thumb: "" } };
    this.change(fields, false);
    this.restart = Boolean(restart);
  }

  // Backspace brings the discarded work back.
  discard() {
    if (this.busy) return;
    this.rebase();
    this.change(answerFrom(this.screen.given, this.draft.marks.length));
    this.restart = true;
  }

  overwrite() {
    if (this.busy) return;
    this.rebase();
    this.keep({});
    this.submit();
  }

  // Editing

  giveThumb(thumb) {
    if (this.lone) this.change({ thumb });
  }

  pick(position, tie, toggles = false) {
    if (this.lone) return;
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
    if (this.lone) return;
    const { marks } = this.draft;
    const open = marks.filter((mark) => mark === null).length;
    this.change({ marks: open > 1 ? withRestTied(marks) : marks.map(() => 1) });
  }

  toggleAllBad() {
    this.change(this.lone ? { thumb: "down" } : { allBad: !this.draft.allBad });
  }

  flagged(position, flag) {
    return this.draft.flags.some(([at, name]) => at === position && name === flag);
  }

  flag(position, flag) {
    const others = this.draft.flags.filter(([at, name]) => at !== position || name !== flag);
    this.change({ flags: this.flagged(position, flag) ? others : [...others, [position, flag]] });
  }

  write(name) {
    this.opened.add(name);
    refresh(this);
    const input = this.root.querySelector(`[name="${name}"]`);
    input.scrollIntoView({ block: "nearest" });
    input.focus({ preventScroll: true });
  }

  // Answering

  // The boxes have no `maxlength`, which would cut a pasted text without a word.
  obstacle(...fields) {
    if (this.conflict) return "Choose above which answer to keep.";
    for (const name of fields) {
      const [length, limit] = [[...this.draft[name].trim()].length, this.screen.limits[name]];
      if (length > limit) return `The ${FIELDS[name]} has ${length.toLocaleString()} characters. The limit is ${limit.toLocaleString()}.`;
    }
    return "";
  }

  // Resolves to the next screen once the answer is stored, and else to null.
  async send(answer) {
    this.tick();
    const { flags, comment, seen, ticket, sent } = this.draft;
    this.keep({ sent: [...new Set([...sent, answer.key])], key: answer.skipped ? null : answer.key });
    const whole = { flags, comment: comment.trim().toWellFormed(), seconds: this.clock.seconds, ...answer };
    const words = { during: "Saving…", failure: "Not confirmed. " };
    const reply = await this.go({ action: "submit", item: ticket, seen, sent: sent.toReversed(), answer: whole }, words);
    if (reply?.newer) {
      this.keep({ key: null, sent: [] });
      this.show({ ...this.screen, given: reply.newer }, "open");
      this.tell(this.conflict ? `Not saved. ${reply.error}` : `${reply.error} That answer is shown.`, true);
    }
    return reply && !reply.error ? reply : null;
  }

  async submit() {
    if (this.busy) return;
    const { allBad, thumb, written, key } = this.draft;
    const ranks = finished(this.draft);
    const first = this.lone ? "Say first whether it is good (Y) or bad (X)." : "Rank the responses first. T ties those that are left.";
    const obstacle = this.obstacle("written", "comment") || (!ranks && first);
    if (obstacle) return this.tell(obstacle, true);
    const next = await this.send({ ranks, all_bad: allBad, thumb, written: written.trim().toWellFormed(), key: key ?? randomKey() });
    if (!next) return;
    this.dropDraft();
    this.skips = [];
    if (this.memory.get(`read.${next.name}`) !== this.screen.guidelines.version) this.toggle("guidelines", false);
    this.show(next, "submit");
    if (!this.message) this.tell("Saved.");
  }

  async skip() {
    if (this.busy) return;
    const obstacle = this.obstacle("comment");
    if (obstacle) return this.tell(obstacle, true);
    const next = await this.send({ skipped: true, key: randomKey() });
    if (!next) return;
    if (this.changed) this.keep({ skipped: true });
    else this.dropDraft();
    this.skips.push(this.draft.ticket);
    const withdrawn = this.screen.given && !this.screen.given.skipped;
    this.show(next, "submit");
    this.tell(withdrawn ? "Skipped, and your answer is withdrawn." : "Skipped.");
  }

  get skipToUndo() {
    return this.covered ? this.screen.item.ticket : this.skips.at(-1);
  }

  async undoSkip() {
    const ticket = this.skipToUndo;
    if (!ticket) return;
    const reply = await this.visit({ action: "unskip", item: ticket, key: randomKey() }, { failure: "Not confirmed. " });
    if (!reply || reply.error) return;
    this.skips = this.skips.filter((other) => other !== ticket);
    this.tell(reply.given?.skipped ? "The item is back." : "Your saved answer stands.");
  }

  // Time

  // Time in a hidden tab is not time spent on the item.
  tick = (event) => {
    const now = performance.now();
    const wasHidden = event ? !document.hidden : document.hidden;
    if (!wasHidden) this.clock.seconds += (now - this.clock.since) / 1000;
    this.clock.since = now;
  };

  // Reading and typing keep the item; a tab that is only left open does not.
  active = () => {
    this.follow();
    if (!this.working || performance.now() - this.clock.renewed < this.screen.renew_seconds * 1000) return;
    this.clock.renewed = performance.now();
    this.connection.ask({ action: "renew" }, this.token);
  };
}

// Puts a page into `root`, until `signal` is aborted. `keys` is the element whose keys are the page's.
function mount(connection, root, keys, signal) {
  const page = new Page(connection, root);
  const on = (target, name, listener) => target.addEventListener(name, listener, { signal });
  on(keys, "keydown", (event) => onKey(page, event));
  on(document, "visibilitychange", page.tick);
  on(window, "storage", page.follow);
  on(window, "beforeunload", (event) => page.memory.holdsOnlyCopy && event.preventDefault());
  for (const name of ["pointerdown", "wheel", "focusin"]) on(root, name, page.active);
  // A double click selects a word, so its second press takes back the pick that its first made.
  on(root, "mousedown", (event) => {
    if (event.detail === 2 && !event.shiftKey && page.clicked && page.clicked === page.undo.at(-1)) page.takeBack();
    page.clicked = null;
  });
  // After a click, Enter must submit, and not press that button again.
  on(root, "click", (event) => {
    const typing = document.activeElement.matches("input, textarea");
    if (event.detail && page.screen && !typing) root.focus({ preventScroll: true });
  });
  signal?.addEventListener("abort", () => {
    page.attempt = null;
    page.panes?.disconnect();
  });
  page.start();
}
