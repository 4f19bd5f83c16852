# The quick start's task in two rounds of sampling, ranking, DPO and comparing. It stops where it needs people.
# With a model as the judge it runs through: --set rank.reward=runs/quickstart/reward
shared:
  max_new_tokens: 24

stages:
  - name: sft
    model: HuggingFaceTB/SmolLM2-135M
    data: data/honesty/demonstrations.jsonl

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

      - name: eval
        model: dpo
        baseline: sft
        data: data/honesty/questions.jsonl
        judge: data/honesty/judge.py:honest
        must_not_fall:
          - data/honesty/judge.py:admissions
          - data/honesty/judge.py:right_answers
        must_not_rise: data/honesty/judge.py:needless_refusals
