"""PPO (Schulman et al. 2017) for a language model, as in Ziegler et al. 2019 and Ouyang et al. 2022.

It departs from them in that scores are standardised by their running mean and deviation, so that one KL coefficient
and one stop penalty suit a reward of any scale. RLOO and GRPO change only the advantages, and PPO-ptx only adds a term.
"""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed

from pipeline.algorithms import advantages as ppo_math
from pipeline.algorithms.critic import Critic
from pipeline.algorithms.preview import NOTHING_HELD_OUT, describe
from pipeline.algorithms.rollouts import (
    Actor,
    Experience,
    Rollout,
    critic_experiences,
    group_experience,
    mean_rewards,
    measure,
    observe,
)
from pipeline.console import say
from pipeline.engine import layouts
from pipeline.engine.kernels import to_device
from pipeline.engine.layouts import TokenRow
from pipeline.engine.model import response_rows
from pipeline.engine.source import ModelSource
from pipeline.hashing import number
from pipeline.outputs.output import Output
from pipeline.settings.training import PpoSettings
from pipeline.tokenization.corpus import Corpus
from pipeline.training.inputs import decoding
from pipeline.training.job import Job, run_job
from pipeline.training.loop import Findings, Method, Step
from pipeline.training.optimizer import Objective, Optimizer, Terms

KL_RESPONSES, KL_ROUNDS = 256, 8  # for --final-kl


def run(settings: PpoSettings) -> Output:
    return run_job(settings, lambda job: method(settings, job))


def start_critic(settings: PpoSettings, job: Job) -> Critic:
    """The reward model, if it reads the policy's tokens on the policy's base. Else the policy with a zero head."""

    def fits(reward: ModelSource) -> bool:
        same_base = settings.full or (reward.has_adapter and job.loader.key(reward) == job.loader.key(job.origin))
        alike = reward.output and reward.form == job.origin.form and same_base
        return bool(alike) and reward.chat().fingerprint == job.chat.fingerprint

    source = next(filter(fits, job.reward.origins), None) if job.reward and job.reward.sole else None
    network = job.loader.trainable(source or job.origin, settings, job.chat, scorer=True)
    network.bias = torch.zeros(1, device=job.loader.world.device, requires_grad=True)
    say(f"The critic starts from {source.name if source else 'the policy, with a new head'}.")
    learner = Optimizer(network, settings, settings.critic_learning_rate or settings.peak_rate)
    return Critic(learner, settings.value_clip, source.manifest["offset"] if source else None)


def method(settings: PpoSettings, job: Job) -> Method:
    assert job.reward
    scorers = {name: reward.load(job.loader) for name, reward in job.reward.rewards.items()}
    policy = Optimizer(job.loader.trainable(job.origin, settings, job.chat), settings, settings.peak_rate)
    critic = start_critic(settings, job) if settings.advantages == "gae" else None
    reference, how = job.loader.reference(job.origin, settings), decoding(settings, job.chat, job.limit)
    ppo = Ppo(settings, job, Actor(policy.network, reference, scorers, job.reward.total, job.chat, how), policy, critic)
    return Method([policy, critic.learner] if critic else [policy], ppo.step, ppo.conclude, ppo.begin, ppo.state)


@dataclass
class Ppo:
    settings: PpoSettings
    job: Job
    actor: Actor
    policy: Optimizer
    critic: Critic | None
    state: dict[str, Any] = field(default_factory=dict)

    def begin(self) -> None:
        self.state.update(kl_coefficient=self.settings.kl_coefficient, moments=[0, 0.0, 0.0])
        self.state.update(good=self.policy.weights(), good_step=0)
        self.state["start"] = self.state["good"] if self.settings.final_kl else None
        rewards = mean_rewards(self.held_out()) if self.job.held_out else {}
        self.state.update({f"{name}_before": value for name, value in rewards.items()})

    def step(self, step: Step) -> dict[str, Any]:
        settings, state = self.settings, self.state
        set_seed(number(settings.seed, step.number) % 2**32)  # for a reward function that draws random numbers

        # 1. Sample K responses for each prompt, and score them.
        seeds = [[number(settings.seed, step.number, i, k) for k in range(settings.responses)] for i in step.indices]
        groups = self.actor.roll_out(step.examples, seeds)
        metrics: dict[str, Any] = {"loss": None} | measure([rollout for group in groups for rollout in group])
        metrics |= {"kl_coefficient": state["kl_coefficient"], "sample": groups[0][0].text}
        metrics["tokens"] = sum(layouts.tree_size([rollout.row.tokens for rollout in group]) for group in groups)

        # 2. Stop if the policy has run away from the reference.
        if self.ran_away(metrics["kl"]):
            return metrics
        state.update(good=self.policy.weights(), good_step=step.number - 1)

        # 3. Standardise the scores. A response without one takes no part.
        groups = [own for group in groups if (own := [rollout for rollout in group if rollout.score is not None])]
        if not groups:
            self.policy.drop("the reward scored no response", "Check what it returns, and how much text it can read")
            return metrics
        first = not state["moments"][0]
        scale = observe(state["moments"], [rollout.score or 0.0 for group in groups for rollout in group])

        # 4. Advantages, with the KL penalty: from the critic's values, or else from a prompt's other responses.
        if self.critic:
            if first:
                state["features"] = self.critic.standardise(groups, scale)
            values = self.critic.values(groups, state["features"])
            batch = critic_experiences(groups, values, scale, state["kl_coefficient"], settings)
        else:
            batch = [group_experience(group, scale, state["kl_coefficient"], settings) for group in groups]

        # 5. Several epochs of minibatches. A prompt's responses stay together, so that it is computed once.
        updates: list[dict[str, float]] = []
        for epoch in range(settings.ppo_epochs):
            order = np.random.default_rng(number(settings.seed, step.number, epoch)).permutation(len(batch))
            for part in np.array_split(order, min(settings.minibatches, len(batch))):
                updates.append(self.update([batch[index] for index in part], step.number, len(updates)))

        # 6. Adapt the KL coefficient.
        if settings.kl_target:
            state["kl_coefficient"] = ppo_math.adapted_coefficient(
                state["kl_coefficient"], metrics["kl"], settings.kl_target
            )
        # Before the first update the trainer's probabilities should be the sampler's.
        means = {name: fmean(own[name] for own in updates) for name in updates[0]}
        return metrics | means | {"sampler_gap": updates[0]["drift"]}

    def update(self, minibatch: list[Experience], *place: int) -> dict[str, float]:
        more = [self.language_model(self.job.text, minibatch, place)] if self.job.text else []
        found = self.policy.update(minibatch, lambda each: each.sequences, self.policy_terms, *more)
        found["policy_loss"] = found["loss"]
        found.pop("added", None)
        if self.critic:
            found["value_loss"] = self.critic.update(minibatch)
        found["loss"] += found.get("value_loss", 0) + self.settings.ptx_weight * found.get("ptx_loss", 0)
        return found

    def language_model(self, text: Corpus, minibatch: list[Experience], place: tuple[int, ...]) -> Objective:
        """PPO-ptx (Ouyang et al. 2022, eq. 2), on one piece of text for each of the minibatch's prompts."""
        drawn = np.random.default_rng(number(self.settings.seed, "text", place)).integers(
            len(text), size=len(minibatch)
        )
        rows = [row for piece in map(text.__getitem__, drawn) for row in response_rows(piece.prompt, piece.responses)]
        # The update divides by the responses' tokens, and this term is a mean over the text's.
        scale = sum(len(each.logprobs) for each in minibatch) / sum(len(row.at) for row in rows)

        def terms(batch: list[TokenRow]) -> Terms:
            loss = -self.actor.policy.logprobs(batch)
            return {"added": self.settings.ptx_weight * scale * loss, "ptx_loss": loss}

        return Objective(rows, lambda row: [row.tokens], terms, "added")

    def policy_terms(self, batch: list[Experience]) -> Terms:
        logprobs = self.actor.policy.logprobs([row for each in batch for row in each.rows], self.settings.temperature)
        old = to_device(torch.cat([each.logprobs for each in batch]), logprobs.device)
        advantages = to_device(torch.cat([each.advantages for each in batch]), logprobs.device)
        return {
            "loss": ppo_math.policy_loss(logprobs, old, advantages, self.settings.clip),
            "drift": (logprobs - old).abs(),
            "clipped": (logprobs - old).expm1().abs() > self.settings.clip,
        }

    def ran_away(self, kl: float) -> bool:
        if kl <= self.settings.max_kl:
            return False
        self.policy.load_weights(self.state["good"])
        self.state["stopped"] = (
            f"KL reached {kl:.1f} nats, past --max-kl {self.settings.max_kl:g}, so the model is kept as it was after "
            f"step {self.state['good_step']}. Raise --kl-coefficient or lower --learning-rate."
        )
        say(self.state["stopped"])
        return True

    def held_out(self) -> list[Rollout]:
        set_seed(self.settings.seed % 2**32)
        seeds = [[number(self.settings.seed, example.prompt)] for example in self.job.held_out]
        return [group[0] for group in self.actor.roll_out(self.job.held_out, seeds)]

    def draw_back(self, limit: float) -> list[str]:
        """Keep the largest share of the weights' change whose KL is within the limit, found by false position."""
        train, start, trained = self.job.train, self.state["start"], self.policy.weights()
        examples = [train[index * len(train) // KL_RESPONSES] for index in range(KL_RESPONSES)]
        seeds = [[number(self.settings.seed, "final", index)] for index in range(KL_RESPONSES)]
        actor = replace(self.actor, scorers={}, total=lambda _: None)

        def keep(share: float) -> None:
            self.policy.load_weights({name: start[name].lerp(each, share) for name, each in trained.items()})

        within, beyond, share = (0.0, 0.0), (1.0, limit), 1.0  # each end is a share and its KL
        for _ in range(KL_ROUNDS):
            keep(share)
            kl = max(0.0, measure([own[0] for own in actor.roll_out(examples, seeds)])["kl"])
            within, beyond = ((share, kl), beyond) if kl <= limit else (within, (share, kl))
            if within[0] == 1 or within[1] > 0.95 * limit:
                break
            # KL grows about as the share's square.
            share = float(np.interp((0.99 * limit) ** 0.5, np.sqrt([within[1], beyond[1]]), [within[0], beyond[0]]))
        keep(within[0])
        return [f"{within[0]:.0%} of the weights' change is kept, for a KL of {within[1]:.2f} on training prompts."]

    def conclude(self) -> Findings:
        kept = self.draw_back(self.settings.final_kl) if self.settings.final_kl else []
        rollouts = self.held_out() if self.job.held_out else []
        if rollouts and "stopped" not in self.state and self.ran_away(measure(rollouts)["kl"]):
            rollouts = self.held_out()
        stopped = [self.state["stopped"]] if "stopped" in self.state else []
        if not rollouts:
            return Findings({"stopped": bool(stopped)}, [*stopped, *kept, NOTHING_HELD_OUT])
        prompts = [example.prompt for example in self.job.held_out]
        seen = describe(self.job.chat, prompts, [each.sample for each in rollouts], [each.kl for each in rollouts])
        results: dict[str, Any] = {"stopped": bool(stopped)}
        lines = []
        for name, value in mean_rewards(rollouts).items():
            results |= (both := {f"{name}_before": self.state.get(f"{name}_before"), name: value})
            start, end = ("none" if each is None else f"{each:.3f}" for each in both.values())
            title = f"Reward on {len(rollouts)} held-out prompts" if name == "reward" else f"{name} alone"
            lines.append(f"{title}: {start} before, {end} after.")
        return Findings(results | seen.results, [*stopped, *lines, *kept, *seen.summary], seen.samples)
