"""Repetition and copying, in scripts with and without spaces."""

import pytest

from pipeline.data.group import Group, Response, assistant, user
from pipeline.episodes.repetition import repetition
from pipeline.episodes.words import spelt
from pipeline.evaluation.copying import copied_runs

SENTENCES = [
    "The old ferry leaves the north pier at seven, and doesn't come back until the tide has turned.",
    "那艘旧渡轮早上七点从北边的码头出发，要等到潮水转向以后才会慢慢开回来。",
    "古い渡し船は朝の七時に北の桟橋を出て、潮の流れが変わるまで戻ってきません。",
    "เรือข้ามฟากลำเก่าออกจากท่าเรือทางเหนือตอนเจ็ดโมงเช้าและจะไม่กลับมาจนกว่าน้ำจะลง",
    "낡은 여객선은 아침 일곱 시에 북쪽 부두를 떠나서 물때가 바뀔 때까지 다시는 돌아오지 않습니다.",
]


def copied(answer, source, prompt="Well?"):
    return copied_runs([Group([user(prompt)])], [[Response(assistant(answer))]], source)[0][0]


@pytest.mark.parametrize("sentence", SENTENCES)
def test_a_loop_is_found_in_any_script(sentence):
    assert repetition(sentence) == 0
    assert 0.7 < repetition(sentence * 5) < 0.85


def test_a_loop_inside_one_word_is_found():
    assert repetition("ha" * 100) > 0.9


@pytest.mark.parametrize("sentence", SENTENCES)
def test_a_long_run_is_a_copy_and_a_phrase_or_a_quotation_of_the_prompt_is_not(sentence):
    source = [Group([user("Other")], [Response(assistant(f"First. {sentence} Last."))])]
    assert copied(f"Yes: **{sentence.upper()}**", source)
    assert not copied(sentence[: len(sentence) // 2], source)
    assert not copied(sentence, source, prompt=f"Summarise: {sentence}")


def test_twelve_words_make_a_copy_even_across_the_lines_of_a_text():
    words = [f"w{number}" for number in range(30)]
    lines = [Group([user(" ".join(words[start : start + 5]))]) for start in range(0, 30, 5)]
    assert not copied(" ".join(["x", *words[3:14], "x"]), lines)
    assert spelt(copied(" ".join(["x", *words[3:15], "x"]), lines)) == " ".join(words[3:15])
