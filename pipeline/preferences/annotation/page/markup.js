// Shows the HTML of markup.py, and typesets its formulas. A formula that cannot be shown whole keeps its source.

const KATEX_OPTIONS = { trust: false, strict: "ignore", maxSize: 10, maxExpand: 1000 };
const FORMULA_DEPTH = 200; // of elements within elements. A browser's tab crashes at a few thousand
const NOT_TYPESET = [
  // These hide their argument, or put it over other text.
  /\\([hv]?phantom|(math)?[lrc]lap|smash|raisebox|rule|m?kern|[hm]skip|tmspace|mathchoice|TextOrMath)(?![A-Za-z])/,
  /\\((err)?message|show|href|url|includegraphics|html[A-Za-z]+)(?![A-Za-z])|\\[A-Za-z]*@/,
  /\{\s*transparent\s*\}/,
  /(\\hspace\*?\s*\{|\\\\\s*\[)\s*-|(\\!\s*){4}/,
  // These let a short formula take any amount of work: macros, and a number of columns.
  /\\([gex]?def|(future)?let|(re)?newcommand|providecommand)(?![A-Za-z])/,
  /\\begin\s*\{align(ed)?at\*?\}(?!\{\d\})/,
];

function typeset(formula) {
  // To TeX, the rest of the line after `50%` would be a comment.
  const latex = formula.value.replace(/\\.|%/gs, (found) => (found === "%" ? "\\%" : found));
  if (NOT_TYPESET.some((pattern) => pattern.test(latex))) return;
  const result = h("span", {});
  try {
    katex.render(latex, result, { ...KATEX_OPTIONS, displayMode: formula.classList.contains("displayed") });
  } catch {
    return;
  }
  if (result.querySelector(`:scope${" > *".repeat(FORMULA_DEPTH)}`)) return;
  formula.title = formula.textContent;
  formula.classList.add("typeset");
  formula.replaceChildren(...result.childNodes);
}

function rendered(html, style = "rendered") {
  const element = h("div", { class: style });
  element.innerHTML = html;
  element.querySelectorAll(".formula").forEach(typeset);
  return element;
}
