// What both pages are built from. Text enters as text; the only HTML is what markup.py rendered.

const ROLES = { system: "System", user: "User", assistant: "Assistant", tool: "Tool result", tools: "Tools" };

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child || child === 0) element.append(child);
  return element;
}
