"""The renderer shows what the model wrote."""

import random
import re
import sys
import unicodedata
from collections import Counter
from html.parser import HTMLParser

import pytest

from pipeline.data.group import assistant
from pipeline.preferences.annotation.markup import prompt_views, response_views, tools_view
from pipeline.preferences.annotation.rendering.markdown import to_html

TAGS = {"p", "span", "div", "pre", "code", "em", "strong", "ul", "ol", "li", "blockquote", "hr", "table", "tr", "th"}
TAGS |= {"td", "h1", "h2", "h3", "h4", "h5", "h6", "mark", "details", "summary"}


class Page(HTMLParser):
    """`inside` has the text of each element, by tag."""

    def __init__(self, html):
        super().__init__()
        self.text, self.inside, self.attributes, self.open = "", {}, [], []
        self.feed(html.replace('">\n', '">'))
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.attributes += attributes
        self.inside.setdefault(tag, []).append("")
        if tag != "hr":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data
        for tag in set(self.open):
            self.inside[tag][-1] += data


def shown(text):
    return Page(to_html(text))


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "x**2 + y**2 and 2 * 3 * 4",
        "(a)*(b)*(c)",
        "def __init__(self, *args, **kwargs):\n    self._x_ = 1",
        "  indented = True",
        r"C:\logs\*.txt and \\server\share\_new and a\*b\*c",
        "rm *.txt foo.* src/**/*.py /* note */",
        "(*p).x = (char*)y; int *a, *b;",
        "SELECT COUNT(*), SUM(*) FROM t",
        "长*宽*高",
        "a[i](x) and ~~5 and ~~6",
        ">= 3",
        "> 5",
        ">>> print(1)",
        "> quoted\n>= 3",
        "total\n=====",
        "# C #",
        "Name: ___\n___",
        "$5 and $6",
        "$5-$6, $5/$6, US$5 or 6$, 5$ and 6$",
        "It is $100 (US$) now",
        "$5, or 4$",
        "$HOME/$USER:${PATH}/$(pwd) and $a = $_POST",
        "$$ for cheap and $$$ for dear, or $$",
        r"sed 's/\(a\)b/\1/' and \[1\] and \(.*\)",
        "<script>go()</script> <!-- aside --> List<int> &lt;",
        '![<b>cat](/cat.png "<i>") [here](https://example.org/a_b*c*)',
        "[note]: /page",
        pytest.param("<img>" * 30_000, id="long"),
    ],
)
def test_what_only_looks_like_formatting_stays_as_written(text):
    page = shown(text)
    assert page.text == text
    assert page.inside.keys() <= {"p", "span", "pre"}


@pytest.mark.parametrize(
    ("text", "tag", "inside"),
    [
        ("**a** and (**b c**), **Note:**d", "strong", ["a", "b c", "Note:"]),
        ("**1) Step** and **2*3*4**", "strong", ["1) Step", "2*3*4"]),
        ("*a (b)*, ***c*** and **d *e***", "em", ["a (b)", "c", "e"]),
        ("**增强：**经常", "strong", ["增强："]),
        ("这是**“重点”**内容，**二**和**三**。", "strong", ["“重点”", "二", "三"]),
        ("**스크립트(script)**는", "strong", ["스크립트(script)"]),
        ("## Learn C#", "h2", ["Learn C#"]),
        ("> a\n>\n> b", "blockquote", ["ab"]),
        ("1. a\n1. b\n7) c", "li", ["1.a", "1.b", "7)c"]),
        ("12\n- 5\n+ 3", "li", ["-5", "+3"]),
        (
            "|x|y|\n|-|-:|\n| a || b | `c | d` |\n| e \\| f | $|g|$ |\n| cut",
            "td",
            ["a || b", "c | d", r"e \| f", "|g|", "cut"],
        ),
        ("|x|\n|-|\n| a | b |", "pre", ["|x|\n|-|\n| a | b |"]),
        ("```print(1)\nx\n```", "pre", ["print(1)x\n"]),
        ("```html\n<img>\n```", "code", ["<img>\n"]),
        ("a\u202eb\x00\ud800", "span", ["U+202E", "U+0000", "U+D800"]),
    ],
    ids=ascii,
)
def test_formatting(text, tag, inside):
    assert shown(text).inside[tag] == inside


@pytest.mark.parametrize("text", ["ls *foo*", "cp *old new*", "It is *not* so"])
def test_italics_keep_their_asterisks_which_may_be_a_file_pattern(text):
    page = shown(text)
    assert page.text == text and len(page.inside["em"]) == 1


@pytest.mark.parametrize(
    ("text", "formulas"),
    [
        ("$x^*$ and $y^*$", ["x*", "y*"]),
        (r"\(\{2, 3\}\)", ["{2,3}"]),
        ("$$\na\n- b\n+ c\n=\nd\n$$", ["a−b+c=d"]),
        ("So: \\[\na\n- b\n\\]\nand on", ["a−b"]),
        ("1. Sum:\n   $$\n   a\n   + b\n   $$", ["a+b"]),
        (r"It costs $5, so $x = 5$ and $ y_1 $ and $50%$", ["x=5", "y1", "50%"]),
        ("设$x$为", ["x"]),
        (r"$$\begin{aligned} a &= b \\[2pt] &= c \end{aligned}$$", ["a=b=c"]),
        ("\\begin{align}\na &= 1\n\\end{align}", ["a=1"]),
        (r"\[ \boxed{\frac{1}{2}} \] $\boldsymbol{\alpha} \in \mathbb{R}$", ["12", "𝜶∈ℝ"]),
        (r"$\text{<b>&lt</b>}$", None),
        (r"$\text{<img src=x>}$", ["<img\xa0src=x>"]),
    ],
    ids=ascii,
)
def test_mathematics_is_typeset(text, formulas):
    assert shown(text).inside.get("math") == formulas


@pytest.mark.parametrize(
    "latex", [r"\phantom{1}2", r"\frac{1}", r"\unknown{x}", "{a", r"\href{/a}{b}", r"\def\a{\a\a}\a", "x^", r"a \\ b"]
)
def test_a_formula_that_would_lose_something_stays_as_written(latex):
    assert shown(rf"\({latex}\)").text == rf"\({latex}\)"


@pytest.mark.parametrize(
    ("text", "direction"),
    [
        ("Python هي لغة برمجة عالية المستوى", "rtl"),
        ("- `git status --short` يعرض التغييرات", "rtl"),
        ("שלום means peace in Hebrew", "ltr"),
        ("123", "ltr"),
    ],
    ids=["arabic", "with code", "english", "digits"],
)
def test_direction_follows_the_language(text, direction):
    assert shown(text).attributes[0] == ("dir", direction)


PIECES = [
    *("a", "b7", "42", "é", "中", "نص", " ", " ", " ", "\n", "\n", "\n\n", "\t", "    ", "\r\n", "\xa0", "\u2028"),
    *"*_`#>-+=|\\$[](){}<>&~^/%!:.,\"'",
    *("**", "```", "$$", r"\(", r"\)", r"\[", r"\]", "- ", "1. ", "> ", "# ", "---", "|a|b|\n|-|-|\n", "](https://a)"),
    *("<img src=x>", "&lt;", "```py\n"),
]


def random_texts(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        some = rng.sample(PIECES, rng.randint(3, 15))
        yield "".join(rng.choices(some, k=rng.randint(1, 40)))


def meaningful(text):
    plain = unicodedata.normalize("NFKC", text).replace("−", "-")
    return [character for character in plain if character.isalnum() or character in "+=</%!"]


def check_nothing_is_lost(text):
    page = shown(text)
    assert {tag for tag in page.inside if not tag.startswith("m")} <= TAGS, text
    assert not {name for name, _ in page.attributes} & {"href", "src", "style", "id"}, text
    if "math" in page.inside:  # a formula's commands become symbols, and its scripts may change places
        assert not Counter(meaningful(re.sub(r"\\[A-Za-z]+|\\[^][()]", "", text))) - Counter(meaningful(page.text)), (
            text
        )
        return
    assert meaningful(page.text) == meaningful(text), text
    # Each other mark is there too, unless the page has the element that it stands for.
    elements = {"`": {"code"}, "|": {"table"}, ":": {"table"}, "-": {"table", "hr"}, ">": {"blockquote"}, "~": {"pre"}}
    elements["#"] = {f"h{level}" for level in range(1, 7)}
    for mark in "`|:->~#_\\$[](){}&^.,":
        assert page.text.count(mark) == text.count(mark) or elements.get(mark, set()) & page.inside.keys(), text
    stars = 4 * len(page.inside.get("strong", ()))
    assert page.text.count("*") + stars == text.count("*") or "hr" in page.inside, text


@pytest.mark.parametrize("seed", range(3))
def test_rendering_loses_no_letter_digit_or_operator(seed):
    for text in random_texts(seed, 1000):
        check_nothing_is_lost(text)


def test_arithmetic_is_never_formatting():
    rng = random.Random(0)
    operands = ["2", "x", "y_1", "(a)", "f(x)", "3.5", "v[i]"]
    operators = [sign.center(len(sign) + gap) for sign in ("*", "**", "-", "|", "||", ">", "^") for gap in (0, 2)]
    for _ in range(1000):
        text = "".join(rng.choice(operands) + rng.choice(operators) for _ in range(rng.randint(1, 6))) + "z"
        assert shown(text).text == text


def test_what_is_nested_too_deeply_is_not_dropped():
    text = "- " * 40 + "deep"
    assert shown(text).text == text


def calls_to_render(text):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        to_html(text)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("unit", ["$$a\n\n", "\\[\n", "*a ", "[", "`a``", "|a|\n|-|\n", "> # a\nb\n", "- a\n", "\\( "])
def test_work_grows_with_the_length(unit):
    assert calls_to_render(unit * 800) < 2.5 * calls_to_render(unit * 400)


def message_view(message):
    return prompt_views(None, [message])[0]


def test_reasoning_is_folded_and_tool_calls_are_readable():
    call = {"function": {"name": "run", "arguments": {"code": 'print("<b>")\nexit()', "n": 1, "text": "1"}}}
    view = message_view(assistant("Done.") | {"tool_calls": [call], "reasoning_content": "hmm"})
    page = Page(view["html"])
    assert page.inside["details"] == ["Reasoning, 3 charactershmm"] and ("open", None) not in page.attributes
    assert (page.inside["th"], page.inside["td"]) == (["code", "n", "text"], ['print("<b>")\nexit()', "1", '"1"'])
    assert view["raw"].startswith('hmm\n\nDone.\n\n{\n  "name": "run"')
    inline = Page(message_view(assistant("<think>hmm</think>Done."))["html"])
    assert (inline.inside["details"], inline.inside["p"][-1]) == (page.inside["details"], "Done.")
    assert Page(tools_view([{"type": "function", "function": {"name": "<run>"}}])["html"]).inside["summary"] == [
        "<run>"
    ]


def test_a_tool_s_result_is_not_markdown():
    assert Page(message_view({"role": "tool", "content": "# **a**"})["html"]).text == "# **a**"


def test_near_identical_answers_have_their_differences_marked():
    texts = [
        "The **capital** of Australia is Canberra, and $x^2$ is a < b & so on.",
        "The **capital** of Australia is not really Sydney, and $x^3$ is a < b & so on.",
        "Something quite different, which shares hardly a word with either of them.",
        "今天天气很好，我们去公园散步吧。",
        "今天天气很差，我们去公园散步吧。",
    ]
    views = response_views([assistant(text) for text in texts])
    pages = [Page(view["html"]) for view in views]
    marks = [["Canberra", "x2"], ["not really Sydney", "x3"], None, ["好"], ["差"]]
    assert [page.inside.get("mark") for page in pages] == marks
    assert [view["marked"] for view in views] == [True, True, False, True, True]
    assert [page.text for page in pages] == [shown(text).text for text in texts]
    assert response_views([assistant(text) for text in reversed(texts)]) == views[::-1]


def test_marking_changes_no_text():
    for text in random_texts(7, 300):
        texts = [f"one two three four five six seven eight {end}" for end in (text, text[1:] + "x")]
        views = response_views([assistant(text) for text in texts])
        assert [Page(view["html"]).text for view in views] == [shown(text).text for text in texts]
