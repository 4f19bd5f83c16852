"""LaTeX as MathML, which browsers typeset themselves. A formula that would not come out whole is refused."""

import re
import unicodedata
from collections import Counter
from html import escape, unescape
from itertools import zip_longest
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

from pipeline.preferences.annotation.rendering.plain import INVISIBLE

FORMULA_CHARACTERS = 4_000

# These hide text, move it over other text, or define macros, which can grow without end.
REFUSED = re.compile(
    r"\\(?:[hv]?phantom|(?:math)?[lrc]lap|smash|raise(?:box)?|lower|move(?:left|right)|(?:re)?newcommand|newenvironment"
    r"|def|let|DeclareMathOperator|href|style|class|mathchoice|unicode|rule|verb|[hm]?skip|m?kern)(?![A-Za-z])"
)
COMMAND = re.compile(r"\\begin\{array\}\s*\{[lcr| ]*\}|\\(?:begin|end)\{\w+\*?\}|\\[A-Za-z]+|\\.", re.DOTALL)
LAYOUT = re.compile(r"\\(?:text)?color\{#?\w+\}|\\hspace\*?\{[\w. ]+\}|(?<=\\\\)\[[\d.]+(?:pt|em|ex|mm)\]")
ALIGNED = re.compile(r"(\\(?:begin|end))\{(?:aligned|align|split|eqnarray\*?)\}")
GATHERED = re.compile(r"(\\(?:begin|end))\{(?:gathered|gather\*?)\}")
EQUATION = re.compile(r"\\(?:begin|end)\{(?:equation\*?|displaymath)\}")
OPERATORS = frozenset("+-*/=<>|!%")
SPELLINGS = str.maketrans("\u2212\u2217\u2223\u2044", "-*|/")

SCRIPTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "munder": 2, "mover": 2, "msubsup": 3, "munderover": 3}
TAGS = {*SCRIPTS, "mrow", "mi", "mn", "mo", "mtext", "mspace", "msqrt", "mstyle", "mtable", "mtr", "mtd", "mpadded"}
ATTRIBUTES = {"accent", "accentunder", "columnalign", "displaystyle", "fence", "form", "mathvariant", "movablelimits"}
ATTRIBUTES |= {"stretchy", "linethickness", "minsize", "maxsize", "width"}
VALUE = re.compile(r"[a-z-]+|0|\d(?:\.\d+)?em")
# A browser knows one `mathvariant`, "normal". The other alphabets are characters of their own in Unicode.
ALPHABETS = {
    "bold": "BOLD",
    "bold-italic": "BOLD ITALIC",
    "double-struck": "DOUBLE-STRUCK",
    "script": "SCRIPT",
    "fraktur": "FRAKTUR",
}
ENCLOSURES = {"box": "boxed", "updiagonalstrike": "cancelled", "downdiagonalstrike": "cancelled"}
FUNCTIONS = re.compile(r"[A-Za-z]{2,}")


class NotWhole(Exception):
    """The formula would lose something."""


def typeset(latex: str, display: bool) -> str | None:
    """None if it is better shown as written."""
    bare = COMMAND.sub(" ", LAYOUT.sub("", latex))
    if len(latex) > FORMULA_CHARACTERS or REFUSED.search(latex) or INVISIBLE.search(latex) or "&#" in latex:
        return None
    if bare.count("{") != bare.count("}") or not latex.strip():
        return None
    try:
        root = convert_to_element(prepared(latex), display="block" if display else "inline")
        content = "".join(map(written, root))
    except Exception:  # the library has an error class for each mistake, and no common base
        return None
    shown = unescape("".join(root.itertext()))
    if re.search(r"\\[A-Za-z]", shown) or significant(bare) - significant(shown):
        return None  # a command is unknown, or a character has gone
    return f'<math display="{"block" if display else "inline"}" dir="ltr">{content}</math>'


def prepared(latex: str) -> str:
    """In the forms that the library reads best. It would number the rows of `align`, and read `50%` as a comment."""
    latex = EQUATION.sub("", LAYOUT.sub(" ", latex))
    latex = GATHERED.sub(r"\1{matrix}", ALIGNED.sub(r"\1{align*}", latex))
    latex = latex.replace(r"\not=", r"\neq ").replace(r"\not\in ", r"\notin ")
    return re.sub(r"\\text\w*\{[^{}]*\}|\\.|(%)", lambda found: r"\%" if found[1] else found[0], latex)


def significant(text: str) -> Counter[str]:
    plain = unicodedata.normalize("NFKD", text).translate(SPELLINGS)
    return Counter(character for character in plain if character.isalnum() or character in OPERATORS)


def in_alphabet(character: str, alphabet: str) -> str:
    name = re.sub("^(LATIN|GREEK) | LETTER", "", unicodedata.name(character, ""))
    for styled in (f"MATHEMATICAL {alphabet} {name}", f"{alphabet} {name}"):
        try:
            return unicodedata.lookup(styled)
        except KeyError:
            continue
    return character


def note_lines(table: Element) -> None:
    """Tell each cell whether a line runs before or above it, as in an augmented matrix."""
    columns, rows = (["none", *table.get(name, "").split()] for name in ("columnlines", "rowlines"))
    for above, row in zip_longest(rows[: len(table)], table):
        for before, cell in zip_longest(columns[: len(row)], row):
            sides = [name for name, line in (("line-before", before), ("line-above", above)) if line == "solid"]
            cell.set("lines", " ".join(sides))


def written(element: Element) -> str:
    """Only known tags and attributes are written, and all text is escaped here, whatever the library made of it."""
    tag, text = element.tag, unescape(element.text or "")
    kept = {name: value for name, value in element.items() if name in ATTRIBUTES and VALUE.fullmatch(value)}
    if tag == "menclose":
        tag, kept = "mrow", {"class": ENCLOSURES[element.attrib["notation"]]}
    if tag not in TAGS or len(element) != SCRIPTS.get(tag, len(element)) or element.get("linebreak"):
        raise NotWhole
    if tag != "mtext" and (alphabet := ALPHABETS.get(kept.get("mathvariant", ""))):
        text = "".join(in_alphabet(character, alphabet) for character in text)
    if tag == "mtext":
        text = re.sub(r"\\([%$&#_])", r"\1", text)
    if tag == "mi" and FUNCTIONS.fullmatch(text):
        kept["class"] = "function"
    if tag == "mtable":
        note_lines(element)
        if element.get("columnspacing"):
            kept["class"] = "aligned"
    if tag == "mtd" and element.get("lines"):
        kept["class"] = element.attrib["lines"]
    attributes = "".join(f' {name}="{value}"' for name, value in kept.items())
    return f"<{tag}{attributes}>{escape(text)}{''.join(map(written, element))}</{tag}>"
