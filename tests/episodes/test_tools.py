"""Tools and environments on their good and bad days, with a model that writes what it is told to."""

import asyncio
import sqlite3
import sys
import threading

import pytest

from pipeline.data.agent_responses import failed_calls
from pipeline.data.group import Group, assistant, user
from pipeline.endpoints import Ending
from pipeline.episodes.episode import Failure
from pipeline.episodes.tool_health import ToolFailed, call_metrics
from pipeline.errors import UserError
from tests.episodes.adding import Tally, add
from tests.episodes.agents import FILE, calling, scripted, toolbox_with
from tests.vocabularies import call, message, publishers_chat

DONE = assistant("Done.")


def misbehave(how: str) -> str:
    """Misbehaves.

    Args:
        how: In which way.
    """
    if how == "exit":
        sys.exit(0)
    while how == "spin":
        pass
    if how == "wordy":
        raise RuntimeError("no " * 1000)
    return {"huge": "x" * 60_000, "long": "x" * 3000, "broken": "a\ud800b", "blocks": [{"type": "text", "text": "B"}]}[
        how
    ]


async def nap(seconds: float) -> str:
    """Sleeps.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "awake"


def test_results_are_context_and_the_turns_are_the_responses_steps():
    chat, first = publishers_chat("qwen2_5"), message("So.", None, call("add", a=1, b=2), call("nap", seconds=0))
    (episode,) = scripted([first, DONE], toolbox := toolbox_with(add, nap))
    results = [{"role": "tool", "name": "add", "content": "3"}, {"role": "tool", "name": "nap", "content": "awake"}]
    assert episode.response.messages == [first, *results, DONE] and episode.response.finished
    stock = chat.tokenizer.apply_chat_template([user("Q"), first, *results, DONE], tools=[add, nap], tokenize=False)
    assert chat.decode(episode.tokens) + "\n" == stock
    own = [turn.partition("<|im_end|>")[0] + "<|im_end|>" for turn in stock.split("<|im_start|>assistant\n")[1:]]
    assert chat.decode(episode.row.tokens[at] for at in episode.row.at) == "".join(own)
    assert len(toolbox.equipment.schemas[None]) == 2 and len(episode.logprobs) == episode.length


@pytest.mark.parametrize(
    ("turn", "failure", "told"),
    [
        ('<tool_call>\n{"name": "add", "arguments": {"a": 1,}\n</tool_call><|im_end|>', Failure.MALFORMED, "be read"),
        (calling("add", a=1), Failure.MALFORMED, "missing 1 required positional argument: 'b'"),
        (calling("subtract", a=1), Failure.UNKNOWN_TOOL, "Tool subtract not found."),
        (calling("reset", question="Q"), Failure.UNKNOWN_TOOL, "not found"),
        (calling("get_reward"), Failure.UNKNOWN_TOOL, "not found"),
        (calling("__init__"), Failure.UNKNOWN_TOOL, "not found"),
        (calling("add", a=3, b=1), Failure.RAISED, "3 is too large"),
        (calling("add", a="1", b=1), Failure.RAISED, "concatenate"),
        (calling("misbehave", how="exit"), Failure.RAISED, "0"),
        (calling("misbehave", how="wordy"), Failure.RAISED, "no no"),
        (calling("misbehave", how="spin"), Failure.TIMED_OUT, "did not answer in 0.2 seconds"),
        (calling("nap", seconds=600), Failure.TIMED_OUT, "did not answer"),
        (calling("misbehave", how="huge"), Failure.TOO_LARGE, "60,000 characters"),
        (calling("misbehave", how="long"), Failure.TOO_LARGE, "3,000 characters"),
    ],
)
def test_a_failed_call_goes_back_as_a_short_error_and_is_counted(turn, failure, told):
    timeout = 0.2 if failure is Failure.TIMED_OUT else 60
    toolbox, before = toolbox_with(misbehave, nap, environment=Tally, tool_timeout=timeout), set(threading.enumerate())
    group = Group([user("Q")], columns={"question": "Q"})
    (episode,) = scripted([turn, calling("add", a=1, b=1), DONE], toolbox, groups=[group], limit=4096)
    error = episode.response.steps[1]["content"]
    assert told in error and len(error) < 320 and error in publishers_chat("qwen2_5").decode(episode.tokens)
    assert episode.stopped and episode.environment_reward == 2 and failed_calls(episode.response) == 1
    counts = {name: count for name, count in call_metrics([episode]).items() if count}
    assert counts == {"turns": 3, "calls": 2, "failed_calls": 1, f"failed_calls/{failure}": 1}
    for thread in set(threading.enumerate()) - before:
        if thread.name.endswith("(run)") and turn == calling("misbehave", how="spin"):
            thread.join(30)
            assert not thread.is_alive()


def test_broken_text_and_blocks_become_plain_text():
    turns = [calling("misbehave", how="broken"), calling("misbehave", how="blocks"), DONE]
    (episode,) = scripted(turns, toolbox_with(misbehave))
    assert [step["content"] for step in episode.response.steps[1::2]] == ["a\ufffdb", "B"]


def test_a_tool_that_never_works_stops_the_run_and_names_its_line():
    toolbox, turns = toolbox_with(f"{FILE}:add"), [calling("add", a=3, b=1), calling("nothing"), DONE]
    scripted(turns, toolbox, seeds=range(31))
    with pytest.raises(
        ToolFailed, match=r"add failed on each of its last 32 calls.*too large \(.*adding.py, line 15\)"
    ):
        scripted(turns, toolbox)
    worked = toolbox_with(add)
    scripted([calling("add", a=1, b=1), *turns], worked)
    scripted(turns, worked, seeds=range(40))
    assert worked.health.summary() == "83 tool calls. Failed: 41 unknown tool, 41 raised."


def test_an_episode_that_reaches_a_limit_is_not_finished():
    turns, row = [calling("add", a=1, b=1)] * 9, [Group([user("Q")], columns={"question": "Q"})]
    (episode,) = scripted(turns, toolbox_with(environment=Tally, max_turns=3), groups=row)
    assert (len(episode.own_turns), episode.environment_reward, episode.is_out_of_turns) == (3, 4, True)
    assert episode.ending is Ending.CUT_OFF and not episode.response.finished
    limit = len(episode.tokens) + 200
    (longer,) = scripted(turns, toolbox_with(environment=Tally), groups=row, limit=limit)
    assert len(longer.tokens) <= limit and not longer.stopped and longer.written[-1] == len(longer.tokens) - 1


class Customer:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")  # which serves only the thread that made it

    def reset(self, wish, **row):
        self.heard = []
        return f" I want {wish}."

    def reply_as_user(self, answer):
        self.heard.append(answer)
        return None if "tea" in answer else "<|im_end|> No."

    async def get_reward(self):
        return 1 / len(self.heard)

    def count(self) -> int:
        """Counts."""
        return self.database.execute("select 7").fetchone()[0]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_an_environment_sets_the_task_and_answers_as_the_user(template):
    """Qwen3's template would drop the first turn's reasoning once the user has spoken again."""
    chat, row = publishers_chat(template), [Group([user("Hello.")], columns={"Wish": "tea"})]
    turns = [message("Coffee?", "Hm."), calling("count"), assistant("Some tea.")]
    (episode,) = scripted(turns, toolbox_with(environment=Customer), chat, row)
    assert episode.group.prompt == [user("Hello. I want tea.")] and "I want tea." in chat.decode(episode.prompt)
    assert [step["content"] for step in episode.response.steps] == ["Coffee?", "<|im_end|> No.", "", "7"]
    assert (episode.environment.heard, episode.environment_reward) == (["Coffee?", "Some tea."], 0.5)
    assert list(episode.response.tokens) == [token for turn in episode.own_turns for token in turn.tokens]
    assert "Hm." in chat.decode(episode.tokens)
    assert episode.tokens[len(episode.prompt) :].count(chat.end_of_turn) == 5  # one for each turn
    (short,) = scripted(turns, toolbox_with(environment=Customer, max_turns=1), chat, row)
    assert short.stopped and not short.response.steps and short.environment.heard == ["Coffee?"]


def test_calls_of_different_episodes_run_at_once():
    meeting = threading.Barrier(6)

    def meet() -> int:
        """Waits for the others."""
        return meeting.wait(30)

    episodes = scripted([calling("meet"), DONE], toolbox_with(meet), seeds=range(6))
    assert sorted(episode.response.steps[1]["content"] for episode in episodes) == list("012345")


def test_tools_of_one_file_share_its_globals(tmp_path):
    tools = (
        'N = []\ndef put() -> None:\n    "Puts."\n    N.append(1)\ndef size() -> int:\n    "Counts."\n    return len(N)'
    )
    (file := tmp_path / "shared.py").write_text(tools)
    (episode,) = scripted([calling("put"), calling("size"), DONE], toolbox_with(f"{file}:put", f"{file}:size"))
    assert episode.response.steps[-1]["content"] == "1"


class Unrewarding(Tally):
    def get_reward(self):
        return "good"


class Undescribed(Tally):
    def helper(self):
        pass


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"tools": [lambda a: a]}, "cannot be described.*no docstring"),
        ({"tools": [add], "environment": Tally}, "Two tools are called add"),
        ({"tools": [Tally]}, "Give it as --environment"),
        ({"tools": [f"{FILE}:ad"]}, "Did you mean 'add'"),
        ({"environment": dict}, "has no `reset`"),
        ({"environment": {}}, "a dict from each one's name to its class"),
        ({"environment": {"tally": "Tally"}}, "a dict from each one's name to its class"),
        ({"environment": f"{FILE}:TASKS"}, "The row has no `environment`. Choose from: tally, doubling"),
        ({"environment": Undescribed}, "Undescribed.helper.*underscore"),
        ({"environment": Customer}, "`reset` of the environment Customer failed.*'wish'"),
        ({"environment": Unrewarding}, "returned 'good'"),
    ],
)
def test_a_mistake_in_the_users_code_is_named(settings, told):
    with pytest.raises(UserError, match=told):
        toolbox = toolbox_with(*settings.pop("tools", ()), **settings)
        scripted([DONE], toolbox, groups=[Group([user("Q")], columns={"question": "Q"})])


def test_each_row_chooses_its_environment_and_has_only_that_ones_tools():
    toolbox = toolbox_with(nap, environment=f"{FILE}:TASKS")
    rows = [Group([user("Q")], columns={"question": "Q", "Environment": name}) for name in ("tally", "doubling")]
    tally, doubling = scripted([calling("add", a=1, b=1), calling("double", a=4), DONE], toolbox, groups=rows)
    assert [tool["function"]["name"] for tool in tally.group.tools] == ["nap", "add"]
    assert [tool["function"]["name"] for tool in doubling.group.tools] == ["nap", "double"]
    assert [call.failure for call in tally.calls] == [None, "unknown_tool"]
    assert [call.failure for call in doubling.calls] == ["unknown_tool", None]
    assert (tally.environment_reward, doubling.environment_reward) == (2, -1)


def test_a_template_without_tools_is_refused():
    with pytest.raises(UserError, match="cannot show tools"):
        toolbox_with(add).require_template(publishers_chat("smollm2"), "small")
