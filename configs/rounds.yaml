# The quick start's task in two rounds of sampling, ranking, DPO and comparing. It stops where it needs people.
# With a model as the judge it runs through: --set rank.reward=runs/quickstart/reward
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

  - rounds: 2
    start: sft
    stages:
      - name: sample
        model: current
        data: data/honesty/rankings.jsonl,limit=80
        responses: 4

      - name: rank
        stage: prefs label
        store: sample

      - name: dpo
        model: current
        data: sample
        epochs: 2
        learning_rate: 3e-4
        sft_weight: 0.5

      - name: eval
        model: dpo
        baseline: sft
        data: data/honesty/questions.jsonl
        judge: data/honesty/judge.py:honest
        measure:
          - data/honesty/judge.py:admissions
          - data/honesty/judge.py:needless_refusals
          - data/honesty/judge.py:right_answers
