# The quick start's task on an encoder-decoder model.
shared:
  batch_size: 8
  held_out: 0.1
  max_new_tokens: 24

stages:
  - name: sft
    model: google/flan-t5-small
    data: data/honesty/demonstrations.jsonl
    epochs: 6
    learning_rate: 2e-3

  - name: reward
    model: sft
    data: data/honesty/rankings.jsonl
    epochs: 2
    learning_rate: 1e-3

  - name: dpo
    model: sft
    data: data/honesty/rankings.jsonl
    epochs: 2
    learning_rate: 1e-3
    sft_weight: 0.5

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
    must_not_fall:
      - data/honesty/judge.py:admissions
      - data/honesty/judge.py:right_answers
    must_not_rise: data/honesty/judge.py:needless_refusals
