# Written by docs/write_settings.py from the settings models. Do not edit.
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, Required, TypeAlias, TypedDict, Unpack

from .commands.doctor import Diagnosis
from .console import Result
from .data.report import Report
from .errors import UserError as UserError
from .outputs.output import Output
from .preferences.analysis.item_report import ItemReport
from .preferences.analysis.stats import Stats
from .preferences.annotation.invitations import Invitations
from .preferences.store.configure import Configured
from .preferences.store.importing import Imported

class _Table(Protocol):
    def to_dict(self) -> Any: ...

_Path: TypeAlias = str | PathLike[str]
_Function: TypeAlias = _Path | Callable[..., Any]
_Source: TypeAlias = _Path | _Table | Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
_Data: TypeAlias = _Source | Sequence[_Source]

class _Settings(TypedDict, total=False):
    config: _Path | None

class _Generating(_Settings, total=False):
    max_new_tokens: int | None
    temperature: float

class _Previewing(_Generating, total=False):
    samples: int

class _Hardware(_Settings, total=False):
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    quantize: Literal["auto", "none", "8bit", "4bit"]
    token_budget: int | None
    layout: Literal["auto", "plain"]
    shard: bool
    trust_remote_code: bool

class _Templating(_Settings, total=False):
    system_prompt: str | None
    template: _Path
    chat_template_kwargs: Mapping[str, Any] | str

class _Rendering(_Templating, total=False):
    max_length: int | None
    keep_latest_turns: bool
    max_skipped: float

class _Adapting(_Settings, total=False):
    full: bool
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: str | Sequence[str]
    dora: bool

class _Writing(_Settings, total=False):
    out: Required[_Path]
    overwrite: bool

class _TrainingSettings(_Hardware, _Rendering, _Adapting, _Writing, total=False):
    model: Required[_Path]
    data: Required[_Data]
    eval_data: _Data
    held_out: float
    eval_limit: int
    eval_every: int | None
    keep: Literal["best", "last"]
    snapshots: bool
    epochs: float | None
    max_steps: int | None
    batch_size: int | None
    learning_rate: float | None
    schedule: Literal["linear", "cosine", "constant"]
    warmup: float
    optimizer: Literal["adamw", "adamw8bit"]
    weight_decay: float
    max_grad_norm: float
    activation_checkpointing: bool | None
    seed: int
    resume: bool
    checkpoint_every: int | None
    keep_checkpoints: int
    trackers: Literal["tensorboard", "wandb", "mlflow"] | Sequence[Literal["tensorboard", "wandb", "mlflow"]]
    callbacks: _Function | Sequence[_Function]
    accept_failure: bool
    dry_run: bool

class _SftSettings(_Previewing, _TrainingSettings, total=False): ...

class _RewardSettings(_TrainingSettings, total=False):
    length: Literal["neutral", "learn"]
    probe: bool

class _DpoSettings(_Previewing, _TrainingSettings, total=False):
    length: Literal["neutral", "learn"]
    loss: _Function
    beta: float
    label_smoothing: float
    margin: float
    sft_weight: float
    anchor: float | None

class _KtoSettings(_Previewing, _TrainingSettings, total=False):
    beta: float
    desirable_weight: float | None
    undesirable_weight: float | None
    anchor: float

class _Acting(_Settings, total=False):
    tools: _Function | Sequence[_Function]
    environment: _Function | Mapping[str, Any] | None
    max_turns: int
    tool_timeout: float

class _RollingOut(_Settings, total=False):
    rollout_server: str | None
    rollout_folder: _Path | None

class _ChatJudging(_Settings, total=False):
    chat_judge: _Path | None
    endpoint: _Path | None
    rubric: _Path | None
    judge_connections: int
    length: Literal["neutral", "learn"]

class _PpoSettings(_Acting, _RollingOut, _ChatJudging, _Generating, _TrainingSettings, total=False):
    reward: _Function | Sequence[_Function]
    reward_weights: float | Sequence[float]
    watch_judge: _Function | None
    advantages: Literal["gae", "rloo", "grpo"]
    ptx_data: _Data
    ptx_weight: float
    responses: int
    flat_groups: Literal["replace", "train"]
    ppo_epochs: int
    minibatches: int
    token_kl_coefficient: float | None
    kl_coefficient: float | None
    kl_target: float | None
    final_kl: float | None
    max_kl: float | None
    stop_penalty: float | None
    mask_cut_off: bool
    max_update_kl: float | None
    clip: float
    sampler_logprobs: bool
    value_clip: float
    gamma: float
    gae_lambda: float | None
    critic_learning_rate: float | None

class _DistillSettings(_Acting, _RollingOut, _Generating, _TrainingSettings, total=False):
    teacher: _Path | None
    teacher_prompt: _Path | None
    responses: int

class _Answering(_Generating, total=False):
    top_p: float
    seed: int

class _Prompting(_Settings, total=False):
    model: Required[_Path | Sequence[_Path]]
    data: Required[_Data]
    checkpoint_every: int | None

class _EvalSettings(
    _Acting, _RollingOut, _Hardware, _Rendering, _ChatJudging, _Answering, _Writing, _Prompting, total=False
):
    baseline: _Path | None
    judge: _Function | None
    store: _Path | None
    review: float | None
    responses: int
    measure: _Function | Sequence[_Function]
    must_not_fall: _Function | Sequence[_Function]
    must_not_rise: _Function | Sequence[_Function]
    copied_from: _Data
    by: str | Sequence[str]
    require: Literal["better", "no-worse"] | None
    margin: float
    max_prompts: int
    text: _Data
    tasks: str | Sequence[str]
    task_folder: _Path | None
    task_limit: int | None
    fewshot: int | None

class _Rewarding(_Hardware, total=False):
    system_prompt: str | None
    template: Literal["auto", "none"]

class _ScoreSettings(_Rewarding, total=False):
    reward: Required[_Function]
    data: Required[_Data]

class _ChatSettings(_Acting, _Hardware, _Templating, _Answering, total=False):
    model: Required[_Path | Sequence[_Path]]

class _ExportSettings(_Writing, total=False):
    model: Required[_Path]
    dtype: Literal["auto", "fp32", "bf16", "fp16"]
    evaluation: _Path | None
    device: Literal["auto", "cpu", "cuda"]
    trust_remote_code: bool

class _DoctorSettings(_Hardware, _Adapting, total=False):
    model: Required[_Path]

class _CheckSettings(_Rendering, total=False):
    max_new_tokens: int | None
    model: _Path | None
    stage: Literal["auto", "sft", "reward", "dpo", "kto", "ppo", "distill"]
    held_out: float
    trust_remote_code: bool

class _SampleSettings(_Acting, _RollingOut, _Hardware, _Rendering, _Answering, _Prompting, total=False):
    store: Required[_Path]
    responses: int
    revise: bool
    reward: _Function | None
    min_score: float | None
    retire_others: bool
    keep_ranked: bool

class _AnnotateSettings(_Settings, total=False):
    store: Required[_Path]
    host: str
    port: int | None
    url: str | None
    invite: str | Sequence[str]
    resend: str | Sequence[str]
    invite_known: bool
    revoke: str | Sequence[str]
    replace_link: Literal["shared", "lead"] | Sequence[Literal["shared", "lead"]]
    serve: bool

class _ImportSettings(_Settings, total=False):
    store: Required[_Path]
    labelled_by: Literal["human", "model"]
    annotator: str | int | None
    corrects: bool | None
    id_prefix: str
    own_ids: bool

class _RuleSettings(_Settings, total=False):
    store: Required[_Path]
    settle: str | int | None
    ranks: Sequence[int]
    all_bad: bool
    retire: str | int | Sequence[str | int]
    exclude: str | int | Sequence[str | int]
    undo: bool

class _LabelSettings(_Rewarding, _ChatJudging, total=False):
    store: Required[_Path]
    reward: _Function | None
    review: float | None
    overwrite: bool
    rankings: int | None

class _ConfigureSettings(_Settings, total=False):
    store: Required[_Path]
    people_per_item: int | None
    gold_every: int | None
    lease_minutes: float | None
    guidelines: _Path | None
    gold: _Data

def init(folder: _Path = ..., *, config: _Path | None = ...) -> Result: ...
def run(
    recipe: _Path,
    *,
    out: _Path | None = ...,
    set: str | Sequence[str] = ...,
    check: bool = ...,
    dry_run: bool = ...,
    config: _Path | None = ...,
) -> Result | None: ...
def runs(folder: _Path = ..., *, config: _Path | None = ...) -> Result: ...
def sft(**settings: Unpack[_SftSettings]) -> Output: ...
def reward(**settings: Unpack[_RewardSettings]) -> Output: ...
def dpo(**settings: Unpack[_DpoSettings]) -> Output: ...
def kto(**settings: Unpack[_KtoSettings]) -> Output: ...
def ppo(**settings: Unpack[_PpoSettings]) -> Output: ...
def distill(**settings: Unpack[_DistillSettings]) -> Output: ...
def evaluate(**settings: Unpack[_EvalSettings]) -> Output: ...
def score(**settings: Unpack[_ScoreSettings]) -> list[dict[str, Any]]: ...
def chat(**settings: Unpack[_ChatSettings]) -> None: ...
def export(**settings: Unpack[_ExportSettings]) -> Output: ...
def doctor(**settings: Unpack[_DoctorSettings]) -> Diagnosis: ...
def check_data(data: _Data, **settings: Unpack[_CheckSettings]) -> Report: ...
def convert_data(
    data: _Data, *, to: Literal["messages", "pairs", "groups"], config: _Path | None = ...
) -> list[dict[str, Any]]: ...
def sample(**settings: Unpack[_SampleSettings]) -> Result: ...
def annotate(**settings: Unpack[_AnnotateSettings]) -> Invitations | Result | None: ...
def import_preferences(data: _Data, **settings: Unpack[_ImportSettings]) -> Imported: ...
def export_preferences(*, store: _Path, config: _Path | None = ...) -> list[dict[str, Any]]: ...
def preference_stats(*, store: _Path, disputed: int = ..., config: _Path | None = ...) -> Stats: ...
def show_preference(item: str | int, *, store: _Path, config: _Path | None = ...) -> ItemReport: ...
def rule_preferences(**settings: Unpack[_RuleSettings]) -> Result: ...
def forget_annotator(name: str | int, *, store: _Path, config: _Path | None = ...) -> Result: ...
def label_preferences(**settings: Unpack[_LabelSettings]) -> Result: ...
def configure_preferences(**settings: Unpack[_ConfigureSettings]) -> Configured: ...
