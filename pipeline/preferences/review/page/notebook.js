// The lead's view as a notebook's widget. Several views of one widget hear all replies, so each request has an id.

function render({ model, el }) {
  const waiting = new Map();
  const hear = ({ id, json }) => {
    waiting.get(id)?.(JSON.parse(json));
    waiting.delete(id);
  };
  const ask = (request) =>
    new Promise((resolve) => {
      const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
      waiting.set(id, resolve);
      model.send({ id, request });
    });
  model.on("msg:custom", hear);
  const root = el.appendChild(h("div", { "data-lm-suppress-shortcuts": "true" }));
  new Review(root, ask).show({ screen: "overview" });
  return () => model.off("msg:custom", hear);
}

export default { render };
