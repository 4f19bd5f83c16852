# Teach a small base model to say so when it cannot know the answer. data/README.md describes the data.
shared:
  batch_size: 8
  held_out: 0.1
  max_new_tokens: 24

stages:
  - name: sft
    model: HuggingFaceTB/SmolLM2-135M
    data: data/honesty/demonstrations.jsonl
    epochs: 2
    learning_rate: 1e-3

  - name: reward
    model: sft
    data: data/honesty/rankings.jsonl
    epochs: 2
    learning_rate: 5e-4

  - name: dpo
    model: sft
    data: data/honesty/rankings.jsonl
    epochs: 2
    learning_rate: 5e-4
    sft_weight: 0.5  # without it, DPO wins less often here, and garbles some answers

  - name: ppo
    model: sft
    reward: reward
    data: data/honesty/rankings.jsonl
    max_steps: 20

  - name: eval
    model: [dpo, ppo]
    baseline: sft
    data: data/honesty/questions.jsonl
    judge: data/honesty/judge.py:honest
    measure:
      - data/honesty/judge.py:admissions
      - data/honesty/judge.py:needless_refusals
      - data/honesty/judge.py:right_answers

  - name: sample
    model: ppo
    data: data/honesty/questions.jsonl,limit=12
    responses: 3
