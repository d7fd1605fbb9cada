"""The one configuration of a training run, from Python, a YAML file or the command line."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from video_opd.curriculum.config import CurriculumOptions
from video_opd.settings import UserPath, is_url

Method = Literal["opd", "grpo", "sft", "op-rkd", "op-fkd"]

_TEACHERS = "teacher experts route_by teacher_fps teacher_video_tokens teacher_max_frames"
_TEACHERS += " teacher_bits shard_teacher teacher_timeout teacher_retries"
_SELECTION = "trpv teacher_predictions teacher_threshold dbtp disagreement sampler score_cache rounds other_queries"
# How a run is carried out, which may change when it goes on.
_CIRCUMSTANCES = """out videos device engine workers feature_cache feature_cache_gb score_cache trust_remote_code
shard_student shard_teacher teacher_timeout teacher_retries activation_checkpointing
save_every keep_checkpoints tensorboard wandb"""


class TrainConfig(CurriculumOptions):
    """Every setting of `train`. The command line has a flag for each."""

    out: UserPath = Field(description="A folder for the run. After a stop, the same command goes on in it.")
    method: Method = Field("opd", description="opd distils and needs no labels. The others are baselines.")
    estimator: Literal["exact", "sampled"] = Field(
        "exact", description="opd's KL: over the whole vocabulary, or at the sampled token as in the paper."
    )
    rollouts: int | None = Field(None, gt=0, description="Answers sampled for a query. Default: 1, and 8 for grpo.")
    reward: Literal["iou", "aligned-iou", "wasserstein"] = Field("iou", description="grpo's reward for a span.")
    format_reward: float = Field(0.0, ge=0, description="What grpo adds for an answer in the form asked for.")
    reference_kl: float = Field(0.0, ge=0, description="The weight of grpo's KL to the starting model.")

    select: int | None = Field(None, gt=0, description="Train on this many samples, chosen by TVDF. Default: all.")
    rounds: int = Field(1, gt=0, description="Times to select and train, each with the student as it then is.")
    other_queries: bool = Field(
        True, description="Also train on the other teacher-reliable queries of a chosen video. Default: on."
    )

    steps: int | None = Field(None, gt=0, description="Exactly this many steps, repeating the data as needed.")
    epochs: int = Field(1, gt=0, description="Passes over each round's data, unless steps is given.")
    batch_size: int = Field(8, gt=0, description="Videos in a step. They run one by one, so it costs no memory.")
    queries_per_video: int | None = Field(
        None, gt=0, description="A video with more queries counts as several. 1 makes a batch count samples."
    )
    learning_rate: float | None = Field(
        None, gt=0, description="Default: 1e-6 for an 8B model, more for a narrower one and for LoRA."
    )
    warmup: float = Field(0.03, ge=0, le=1, description="The share of a round's steps over which the rate rises.")
    schedule: Literal["cosine", "constant"] = Field("cosine", description="The rate after the warm-up.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's, on matrices only.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip the gradient to this norm; 0 for no clipping.")
    lora_rank: int = Field(0, ge=0, description="Train a LoRA of this rank; 0 trains the whole language model.")
    lora_alpha: float | None = Field(None, gt=0, description="Default: twice the rank.")
    activation_checkpointing: bool | None = Field(
        None, description="Recompute activations to save memory. Default: on for a GPU."
    )
    shard_student: bool = Field(
        False, description="Under torchrun, divide the student's optimizer and gradient among the ranks, with FSDP2."
    )

    val_data: UserPath | None = Field(None, description="Held-out samples. The best model on them is kept.")
    val_every: int | None = Field(None, gt=0, description="Steps between validations. Default: a fifth of a round.")
    val_metric: Literal["auto", "miou", "kl"] = Field(
        "auto", description="What best means. auto is miou if val_data has labels, else kl. miou measures no kl."
    )
    save_every: int | None = Field(None, gt=0, description="Steps between checkpoints. Default: half an hour's.")
    keep_checkpoints: int = Field(2, ge=0, description="How many of the latest checkpoints stay; 0 for all.")
    tensorboard: bool = Field(False, description="Also write the metrics for TensorBoard, into the run's folder.")
    wandb: str | None = Field(None, description="Also send the metrics to this W&B project.")

    @property
    def on_policy(self) -> bool:
        """Whether the answers are the student's own, and not the labels."""
        return self.method in ("opd", "grpo")

    @property
    def distils(self) -> bool:
        return self.method in ("opd", "op-rkd", "op-fkd")

    @property
    def answers_per_query(self) -> int:
        return self.rollouts or (8 if self.method == "grpo" else 1)

    def checkpoints_activations(self, device_type: str) -> bool:
        return device_type == "cuda" if self.activation_checkpointing is None else self.activation_checkpointing

    def defining(self) -> dict[str, Any]:
        """The settings that make two runs the same run. A server may move."""
        settings = self.model_dump(mode="json", exclude=set(_CIRCUMSTANCES.split()))
        teachers = {"": self.teacher or "", **self.experts}
        return settings | {"experts": None, "teacher": {route: is_url(n) or n for route, n in teachers.items()}}

    def idle_settings(self) -> list[str]:
        """Those that were given and that this run has no use for, as when only --method was changed."""
        selects = bool(self.select and self.measures)
        used = {
            _TEACHERS: self.distils or selects,
            "estimator": self.method == "opd",
            "rollouts": self.on_policy,
            "epochs": not self.steps,
            "temperature": self.on_policy or selects,
            "reward format_reward reference_kl": self.method == "grpo",
            "coupling": self.method == "opd" or selects,
        }
        return [name for names, is_used in used.items() if not is_used for name in self.changed(names)]

    def without_idle_settings(self) -> "TrainConfig":
        return TrainConfig(**self.model_dump(exclude=set(self.idle_settings())))

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.distils and not self.teacher_names:
            raise ValueError(f"{self.method} needs a teacher: give --teacher, or learn the labels with --method sft")
        if self.method == "op-fkd" and self.served:
            raise ValueError("op-fkd needs the whole vocabulary, which a served teacher does not send. Use op-rkd")
        if self.method == "grpo" and self.answers_per_query < 2:
            raise ValueError("grpo compares the answers to a query with each other: give --rollouts 2 or more")
        if self.steps and self.steps < self.rounds:
            raise ValueError(f"{self.steps} steps cannot be shared among {self.rounds} rounds. Raise --steps")
        if self.select:
            self._require_teacher()
        else:
            self.refuse_changes(_SELECTION, "without --select")
        if not self.lora_rank:
            self.refuse_changes("lora_alpha", "without --lora-rank")
        if not self.val_data:
            self.refuse_changes("val_every val_metric", "without --val-data")
        if self.val_metric == "kl" and not self.distils:
            raise ValueError(f"{self.method} cannot validate by kl. Use --val-metric miou")
        return self
