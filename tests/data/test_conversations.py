import random

import pytest

from pipeline.data.conversations import Conversations, path_of
from pipeline.data.group import Group, assistant, user
from pipeline.hashing import number


def paths(*prompts):
    """Each prompt is what the user said, turn by turn. A first turn in angle brackets is a system message."""

    def group(said):
        system = [{"role": "system", "content": said[0]}] if said[0].startswith("<") else []
        turns = [turn for text in said[len(system) :] for turn in (user(text), assistant("ok"))]
        return Group([*system, *turns[:-1]])

    return Conversations.of(path_of(group(said)) for said in prompts)


def distinct(*prompts):
    return len(set(paths(*prompts).keys().tolist()))


def test_an_ordinary_prompt_is_known_by_its_first_question():
    assert paths(["Why  NOT?"], ["<brief>", "why not?"], ["How?", "And then?"]).keys().tolist() == [
        number("why not?"),
        number("why not?"),
        number("how?"),
    ]


@pytest.mark.parametrize("opening", [["Hi"], ["Hello, I need help with an order", "Yes"], ["<shop>", "Hi"]])
@pytest.mark.parametrize("count", [2, 100])
def test_conversations_with_one_opening_are_different_prompts(opening, count):
    assert distinct(*([*opening, f"q{n}"] for n in range(count))) == count


def test_one_question_about_many_documents_is_many_prompts():
    assert distinct(*([f"<document {n}>", "Summarise."] for n in range(100))) == 100


def test_a_tree_is_one_conversation_and_a_greeting_is_no_tree():
    tree = [["q"], *(["q", f"a{i}"] for i in range(6)), *(["q", f"a{i}", f"b{j}"] for i in range(6) for j in range(6))]
    assert distinct(*tree) == 1
    assert distinct(["Hi"], *(["Hi", f"q{n}"] for n in range(100))) == 101


@pytest.mark.parametrize("seed", range(10))
def test_turns_of_one_conversation_share_a_key_and_no_other_has_it(seed):
    rng = random.Random(seed)
    owners, prompts = [], []
    for owner in range(60):
        opening = rng.choice([[], ["Hi"], ["Hi", "I have a question"], ["<shop>", "Hello"]])
        said = [*opening, f"topic {owner}", *rng.choices(["go on", "why?"], k=3)]
        for end in rng.sample(range(len(opening) + 1, len(said) + 1), rng.randint(1, 4)):
            owners.append(owner)
            prompts.append(said[:end])
    keys = paths(*prompts).keys().tolist()
    assert len(set(zip(owners, keys, strict=True))) == len(set(keys)) == 60


def test_what_was_trained_on_is_found_in_other_data():
    trained = paths(*(["Hi", f"q{n}"] for n in range(50)), ["<brief>", "One", "Two"], ["Three"])
    new = [["Hi", "new"], ["Four"]]
    seen = [["Hi"], ["hi", "Q7", "and?"], ["One"], ["Three", "more"], ["<other>", "Three"]]
    assert paths(*new, *seen).within(trained).tolist() == [False] * 2 + [True] * 5
    assert not paths(*(["Hi", f"q{n}"] for n in range(50))).within(paths(["Hi"], ["Hi", "other"])).any()


def test_a_list_of_first_questions_covers_every_conversation_that_opens_so():
    listed = Conversations.of([[number("hi")]])
    assert paths(["Hi", "a"], ["<s>", "Hi", "b"], ["Bye"]).within(listed + paths(["x"])).tolist() == [True, True, False]
