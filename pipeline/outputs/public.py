"""What of a run's record may be published. Entries are picked by name, so that a new one stays private."""

import re
from collections.abc import Iterable

from pipeline.addresses import is_url
from pipeline.console import Json
from pipeline.hashing import digest


def public_name(name: str) -> str:
    """The last part of a path, without options. An address would name a host and a user."""
    if is_url(name.partition(",")[0]):
        return "a database"
    return re.split(r"[/\\]", re.split(r",\w+=", name)[0].rstrip("/\\"))[-1]


def step_id(step: Json) -> str:
    """The same for a step of a lineage and for its public form, whether or not an upgrade has noted its failure."""
    return str(step.get("id") or digest({name: value for name, value in step.items() if name != "failure"}))


def distinct_steps(steps: Iterable[Json]) -> list[Json]:
    """In order. Of a step that comes both from a run and from its export, the run's fuller form is kept."""
    found: dict[str, Json] = {}
    for step in steps:
        if step_id(step) not in found or "id" not in step:
            found[step_id(step)] = step
    return list(found.values())


def public_reward(reward: Json) -> Json:
    """Of a chat judge, neither the server's address nor the rubric's text."""
    public = {"reward": public_name(reward["reward"]), "reward_hash": reward["reward_hash"], "weight": reward["weight"]}
    judge = reward.get("chat_judge")
    return public | {"chat_judge": {"rubric": bool(judge["rubric"])}} if judge else public


def whose_step(step: Json, lineage: Iterable[Json]) -> str:
    """How a card opens a step's line. A student's lineage holds its teacher's training, which its weights do not."""
    is_teachers = any(step_id(step) in later.get("teacher", {}).get("steps", ()) for later in lineage)
    return "For the teacher: " if is_teachers else ""


def public_step(step: Json, hub_base: str | None) -> Json:
    """Its summary is left out, since that quotes answers."""
    on_hub = step.get("hub_data", [])
    public = {
        "id": step_id(step),
        "stage": step["stage"],
        "out": public_name(step["out"]),
        "model": hub_base if step["model"] == hub_base else public_name(step["model"]),
        "data": [name if name in on_hub else public_name(name) for name in step["data"]],
        "summary": [],
    }
    plain = ("examples", "steps", "kept_step", "failure", "hub_data", "model_made", "tools")
    public |= {name: step[name] for name in plain if name in step}
    if labellers := step.get("labelled_by"):
        public["labelled_by"] = list(map(public_name, labellers))
    if agreements := step.get("judge_agreement"):
        public["judge_agreement"] = [each | {"judge": public_name(each["judge"])} for each in agreements]
    if "loss" in step:
        public["loss"] = public_name(step["loss"])
    if teacher := step.get("teacher"):
        public["teacher"] = {name: teacher[name] for name in ("hash", "on_hub", "prompted", "steps")}
        public["teacher"]["name"] = teacher["name"] if teacher["on_hub"] else public_name(teacher["name"])
    if rewards := step.get("rewards"):
        public["rewards"] = list(map(public_reward, rewards))
        public["reward"] = " + ".join(each["reward"] for each in public["rewards"])
        public["reward_hash"] = step["reward_hash"]
    return public
