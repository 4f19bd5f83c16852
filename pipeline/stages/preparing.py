"""All that a stage checks before it loads any weights. A recipe's check calls this too."""

import inspect
from collections.abc import Callable
from typing import Any

from pipeline.distributed.world import World
from pipeline.engine.files.source import locate
from pipeline.episodes.toolbox import find_toolbox
from pipeline.errors import UserError
from pipeline.hashing import digest
from pipeline.judges.chat_reward import find_chat_reward
from pipeline.judges.event_loop import awaited
from pipeline.judges.function_identity import function_identity
from pipeline.judges.mixture import Mixture
from pipeline.judges.rewards import find_reward
from pipeline.methods.method import TrainingSettings
from pipeline.sampling.server.servable import require_servable, require_servable_training
from pipeline.settings.parts import FunctionName, reward_name
from pipeline.settings.rollouts import RollingOut
from pipeline.stages.finding_teacher import find_teacher
from pipeline.stages.starting_model import adapter_after, require_trainable
from pipeline.stages.stored_votes import data_hashes, read_data
from pipeline.training.inputs import Inputs
from pipeline.training.metrics import require_trackers
from pipeline.users_code import load_function, users_code


def prepare(settings: TrainingSettings, world: World) -> Inputs:
    needs, trusted = settings.needs(), settings.trust_remote_code
    require_trackers(settings.trackers)

    source = locate(settings.model, trusted)
    require_trainable(source, settings.method)
    adapter = adapter_after(source, settings)  # to find its mistakes now
    if isinstance(settings, RollingOut) and settings.rollout_server:
        require_servable(source, settings.quantize)
        require_servable_training(settings, adapter.layers if adapter else ())
    chat = source.chat(settings.template).with_defaults(settings.chat_template_kwargs, settings.system_prompt)
    hashes: dict[str, Any] = {"model": source.identity, "template": digest(chat.template)}
    if settings.system_prompt == "":  # the template may not show it, yet a store's items lose theirs
        hashes["system_prompt"] = ""

    if toolbox := find_toolbox(settings, world):
        toolbox.require_template(chat, source.name)
        hashes |= toolbox.hashes

    watch_judge = None
    rewards = [find_reward(name, trusted, chat.continues_text, world=world) for name in needs.rewards]
    weights = list(needs.reward_weights)
    if rewards:  # a chat judge and an environment have entries of their own, so that a change is named once
        hashes["reward"] = Mixture.of(rewards, weights[: len(rewards)]).identity
    if needs.chat_judge:
        rewards.append(chat_judge := find_chat_reward(needs.chat_judge, trusted))
        hashes |= chat_judge.hashes
    if toolbox and toolbox.reward and needs.takes_environments_reward:
        if not rewards:
            toolbox.require_rewards("--reward")
        rewards.append(toolbox.reward)
        weights += [1.0] if weights else []
    if needs.takes_environments_reward and not rewards:
        raise UserError("Nothing gives a reward. Add --reward, or give the environment a method `get_reward`.")
    reward = Mixture.of(rewards, weights) if rewards else None
    if needs.watch_judge:
        watch_judge = find_reward(needs.watch_judge, trusted, chat.continues_text, world=world)
        hashes["watch_judge"] = watch_judge.identity
    teacher = find_teacher(needs.teacher, settings, source, chat) if needs.teacher else None
    hashes |= teacher.hashes if teacher else {}
    found = {name: find_function(given, name) for name, given in needs.functions.items()}
    for name, function in found.items():  # --resume allows another function, but not one of ours in its place
        hashes |= {name: "a function", f"{name}_function": function_identity(function, world)}

    data = read_data(settings, hashes, world)
    if toolbox:
        data["data"].equipment = data["eval_data"].equipment = toolbox.equipment
    return Inputs(
        settings=settings,
        source=source,
        chat=chat,
        reward=reward,
        watch_judge=watch_judge,
        teacher=teacher,
        toolbox=toolbox,
        functions=found,
        callbacks=[find_callback(given) for given in settings.callbacks],
        data=data,
        hashes=hashes | data_hashes(data),
    )


def find_function(given: FunctionName, noun: str) -> Callable[..., Any]:
    return load_function(given, noun) if isinstance(given, str) else given


def find_callback(given: FunctionName) -> Callable[[int, dict[str, Any]], None]:
    """One that is passed in Python prints as usual. On the command line, standard output is kept for the result."""
    function, title = find_function(given, "callback"), f"The callback {reward_name(given)}"
    try:
        inspect.signature(function).bind(0, {})
    except (TypeError, ValueError):
        raise UserError(f"{title} must take (step, metrics).") from None

    def call(step: int, metrics: dict[str, Any]) -> None:
        with users_code(f"{title} failed", keeps_stdout=not isinstance(given, str)):
            if inspect.iscoroutine(result := function(step, metrics)):
                awaited(result)

    return call
