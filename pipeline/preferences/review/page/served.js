// The lead's view as a page of the server. The place is in the address, so that Back and a reload work.

const token = new URLSearchParams(location.search).get("token") ?? "";

async function ask(request) {
  const headers = { "Content-Type": "application/json", "X-Align-Token": token };
  return (await fetch("api", { method: "POST", headers, body: JSON.stringify(request) })).json();
}

const root = document.body.appendChild(h("div", { class: "alone" }));
const review = new Review(root, ask, (place) => history.pushState(null, "", `#${new URLSearchParams(place)}`));
const follow = () => review.show(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
document.title = "Review";
addEventListener("popstate", follow);
follow();
