"""PPO (Schulman et al. 2017) for a language model, as in Ziegler et al. 2019 and Ouyang et al. 2022.

It departs from them in two ways. Scores are standardised by their running mean and deviation, so that one KL
coefficient and one stop penalty suit a reward of any scale. And the inputs of the critic's head are standardised:
a few dimensions of a hidden state are far larger than the rest, and under Adam their noise would drown the value.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed

from pipeline.console import say
from pipeline.hashing import number
from pipeline.models import layouts
from pipeline.models.kernels import to_device
from pipeline.models.network import Network, before
from pipeline.models.origin import Origin
from pipeline.outputs.output import Output
from pipeline.settings.training import PpoSettings
from pipeline.stages.inputs import decoding
from pipeline.stages.job import Job, run_job
from pipeline.stages.preview import NOTHING_HELD_OUT, describe
from pipeline.training import losses
from pipeline.training.learner import Learner, Terms
from pipeline.training.loop import Findings, Method, Step
from pipeline.training.rollouts import Actor, Experience, Rollout, experiences, measure, observe

MEASURED_RESPONSES = 32  # for the critic's inputs
KL_RESPONSES, KL_ROUNDS = 256, 8  # for --final-kl


def run(settings: PpoSettings) -> Output:
    return run_job(settings, lambda job: method(settings, job))


def start_critic(settings: PpoSettings, job: Job) -> Network:
    """The reward model, if it reads the policy's tokens on the policy's base. Else the policy with a zero head."""

    def fits(reward: Origin) -> bool:
        same_base = settings.full or (reward.has_adapter and job.loader.key(reward) == job.loader.key(job.origin))
        return bool(reward.output) and same_base and reward.chat().fingerprint == job.chat.fingerprint

    source = job.reward.origin if job.reward and job.reward.origin and fits(job.reward.origin) else None
    critic = job.loader.trainable(source or job.origin, settings, job.chat, scorer=True)
    critic.bias = torch.zeros(1, device=job.loader.world.device, requires_grad=True)
    say(f"The critic starts from {source.name if source else 'the policy, with a new head'}.")
    return critic


def method(settings: PpoSettings, job: Job) -> Method:
    assert job.reward
    scorer = job.reward.load(job.loader)
    policy, critic = job.loader.trainable(job.origin, settings, job.chat), start_critic(settings, job)
    reference = job.loader.reference(job.origin, settings)
    ppo = Ppo(
        settings,
        job,
        Actor(policy, reference, scorer, job.chat, decoding(settings, job.chat, job.limit)),
        Learner(policy, settings, settings.peak_rate),
        Learner(critic, settings, settings.critic_learning_rate or settings.peak_rate),
    )
    return Method([ppo.policy, ppo.critic], ppo.step, ppo.conclude, ppo.begin, ppo.state)


@dataclass
class Ppo:
    settings: PpoSettings
    job: Job
    actor: Actor
    policy: Learner
    critic: Learner
    state: dict[str, Any] = field(default_factory=dict)

    def begin(self) -> None:
        self.state.update(kl_coefficient=self.settings.kl_coefficient, moments=[0, 0.0, 0.0])
        self.state.update(good=self.policy.weights(), good_step=0)
        self.state["start"] = self.state["good"] if self.settings.final_kl else None
        self.state["reward_before"] = measure(self.held_out())["reward"] if self.job.held_out else None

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
        if first:
            self.standardise_critic(groups, *scale)

        # 4. Values, then rewards with the KL penalty, GAE and whitening.
        critic = self.critic.network
        critic.features = state["features"].to(self.critic.world.device)
        values = critic.infer([before([rollout.row for rollout in group]) for group in groups], critic.scores)
        batch = experiences(groups, values, scale, state["kl_coefficient"], settings)

        # 5. Several epochs of minibatches. A prompt's responses stay together, so that it is computed once.
        updates = defaultdict(list)
        for epoch in range(settings.ppo_epochs):
            order = np.random.default_rng(number(settings.seed, step.number, epoch)).permutation(len(batch))
            for part in np.array_split(order, min(settings.minibatches, len(batch))):
                minibatch = [batch[index] for index in part]
                acted = self.policy.update(minibatch, lambda each: each.sequences, self.policy_terms)
                valued = self.critic.update(minibatch, lambda each: each.sequences, self.value_terms)
                both = {
                    "policy_loss": acted["loss"],
                    "value_loss": valued["loss"],
                    "loss": acted["loss"] + valued["loss"],
                }
                for name, value in (acted | both).items():
                    updates[name].append(value)

        # 6. Adapt the KL coefficient.
        if settings.kl_target:
            state["kl_coefficient"] = losses.adapted_coefficient(
                state["kl_coefficient"], metrics["kl"], settings.kl_target
            )
        # Before the first update the trainer's probabilities should be the sampler's.
        return metrics | {name: fmean(own) for name, own in updates.items()} | {"sampler_gap": updates["drift"][0]}

    def policy_terms(self, batch: list[Experience]) -> Terms:
        logprobs = self.actor.policy.logprobs([row for each in batch for row in each.rows], self.settings.temperature)
        old = to_device(torch.cat([each.logprobs for each in batch]), logprobs.device)
        advantages = to_device(torch.cat([each.advantages for each in batch]), logprobs.device)
        return {
            "loss": losses.policy_loss(logprobs, old, advantages, self.settings.clip),
            "drift": (logprobs - old).abs(),
            "clipped": (logprobs - old).expm1().abs() > self.settings.clip,
        }

    def value_terms(self, batch: list[Experience]) -> Terms:
        values = self.critic.network.scores(before([row for each in batch for row in each.rows]))
        old = to_device(torch.cat([each.values for each in batch]), values.device)
        returns = to_device(torch.cat([each.returns for each in batch]), values.device)
        return {"loss": losses.value_loss(values, old, returns, self.settings.value_clip)}

    @torch.no_grad()
    def standardise_critic(self, groups: list[list[Rollout]], mean: float, spread: float) -> None:
        """Measure the head's inputs, and rewrite a reward model's head to predict standardised scores from them."""
        critic, reward = self.critic.network, self.job.reward
        assert critic.score is not None and critic.bias is not None and reward
        rows = [before([group[0].row]) for group in groups[:MEASURED_RESPONSES]]
        states = torch.cat([own[0] for own in critic.infer(rows, critic.states)])
        floor = 0.05 * states.square().mean(0).median()  # a few tokens understate the variance
        self.state["features"] = torch.stack([states.mean(0), (states.var(0, correction=0) + floor).sqrt()])
        if reward.origin and critic.score.any():
            centre, deviation = self.state["features"].to(critic.score.device)
            critic.bias += (critic.score @ centre - reward.origin.manifest["offset"] - mean) / spread
            critic.score *= deviation / spread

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
        actor = replace(self.actor, scorer=lambda groups: [[None] for _ in groups])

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
        rewards = {"reward_before": self.state["reward_before"], "reward": measure(rollouts)["reward"]}
        start, end = ("none" if value is None else f"{value:.3f}" for value in rewards.values())
        line = f"Reward on {len(rollouts)} held-out prompts: {start} before, {end} after."
        return Findings(
            {"stopped": bool(stopped)} | rewards | seen.results, [*stopped, line, *kept, *seen.summary], seen.samples
        )
