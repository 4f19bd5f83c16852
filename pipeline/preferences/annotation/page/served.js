// The entry of the served page, which talks to app.py.

const linkToken = new URLSearchParams(location.search).get("token");

const server = {
  project: document.body.dataset.project,
  role: document.body.dataset.role,

  async ask(request, token) {
    try {
      const response = await fetch("api", {
        method: "POST",
        headers: { "Content-Type": "application/json", "X-Align-Token": token ?? linkToken },
        body: JSON.stringify(request),
        signal: AbortSignal.timeout(REPLY_SECONDS * 1000),
      });
      if (response.headers.get("Content-Type") === "application/json") return await response.json();
      // Anything else is from a proxy, which answers 502 to 504 while the server restarts.
      if (response.status < 502) return { error: `The request failed with status ${response.status}. Tell the lead.` };
    } catch {}
    return { error: "The server does not answer.", retry: true };
  },

  linkFor(token) {
    return new URL(`?token=${token ?? linkToken}`, location.href).href;
  },

  // A browser that stores nothing would lose the name at the next reload, unless the address bar holds their link.
  withoutMemory(token) {
    history.replaceState(null, "", this.linkFor(token));
  },
};

mount(server, document.body.appendChild(h("div", { class: "align alone shell", tabindex: 0 })), document);
