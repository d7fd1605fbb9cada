"""The groups of settings that shape a training run."""

from typing import Annotated, Literal

from pydantic import Field

from video_opd.config.plugins import Choice, built_in_or_plugin
from video_opd.config.settings import Settings
from video_opd.config.values import DataFiles, UserPath
from video_opd.grounding.rewards import REWARDS

# The built-in choices. A user can also name a function of their own.
_TEACHER_LOSSES = ("reverse-kl", "forward-kl", "jensen-shannon", "spans")


class SamplingOptions(Settings, title="Sampling"):
    """The randomness of a run."""

    temperature: float = Field(
        default=0.9, gt=0, description="For sampling, and for all scores of sampled answers."
    )
    # The limit is the largest seed that fits a signed 64-bit integer.
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**63,
        description="For selection, the data's order, rollouts and LoRA's initialisation.",
    )


class ObjectiveOptions(Settings, title="Objectives"):
    """The settings that shape a method's loss."""

    estimator: Literal["exact", "sampled"] = Field(
        default="exact",
        description="How the reverse KL is computed: "
        "over the whole vocabulary, or at the sampled token as in the paper.",
    )
    rollouts: int | None = Field(
        default=None,
        gt=0,
        le=10**4,
        description="Answers sampled for a query. Default: 1, and 8 for grpo.",
    )
    teacher_loss: Annotated[Choice, built_in_or_plugin(_TEACHER_LOSSES)] | None = Field(
        default=None,
        description="reverse-kl, forward-kl, jensen-shannon, spans, or your own "
        "package.module:function. spans takes the teacher's answers as labels, and works with any "
        "teacher. Default: spans for mixed, else reverse-kl.",
    )
    teacher_weight: float | None = Field(
        default=None,
        ge=0,
        description="The weight of the teacher's term beside the labels'. "
        "Default: 1 for mixed, 0 for grpo.",
    )
    reward: Annotated[Choice, built_in_or_plugin(REWARDS)] = Field(
        default="iou",
        description="grpo's reward: iou, aligned-iou, wasserstein, "
        "or your own package.module:function.",
    )
    format_reward: float = Field(
        default=0.0,
        ge=0,
        le=10**9,
        description="What grpo adds to the reward of an answer in the requested format.",
    )
    reference_kl: float = Field(
        default=0.0, ge=0, description="The weight of grpo's KL to the starting model."
    )
    time_smoothing: float = Field(
        default=0.0,
        ge=0,
        le=10**4,
        description="In sft and mixed, learn each boundary as a Gaussian with this standard "
        "deviation in seconds, so that a near miss costs less than a far one.",
    )
    self_teaching: bool = Field(
        default=True,
        description="In mixed, train on the student's own checked answers where the teacher "
        "fails its check. Default: on.",
    )


class BatchOptions(Settings, title="Steps and batches"):
    """How long a run is, and what a step holds."""

    steps: int | None = Field(
        default=None,
        gt=0,
        le=10**9,
        description="Train for exactly this many steps, repeating the data as needed.",
    )
    epochs: int = Field(
        default=1,
        gt=0,
        le=10**6,
        description="Passes over each round's data, unless steps is given.",
    )
    batch_size: int = Field(
        default=8,
        gt=0,
        le=10**6,
        description="Videos in a step. They run one by one, so a larger batch costs no memory.",
    )
    queries_per_video: int | None = Field(
        default=None,
        gt=0,
        description="A video with more queries than this counts as several. "
        "1 makes a batch count samples.",
    )
    label_share: float = Field(
        default=0.25,
        ge=0,
        lt=1,
        description="The minimum share of a batch that mixed keeps for labelled videos.",
    )
    random_windows: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of videos that are shifted cyclically to start at a random time.",
    )


class OptimizerOptions(Settings, title="Optimizer"):
    """The settings of AdamW and of its schedule, and what is fitted before them."""

    learning_rate: float | None = Field(
        default=None,
        gt=0,
        description="Default: 1e-6 for an 8B model, and more for a narrower one and for LoRA.",
    )
    warmup: float = Field(
        default=0.03,
        ge=0,
        le=1,
        description="The share of a round's steps over which the learning rate rises.",
    )
    schedule: Literal["cosine", "constant"] = Field(
        default="cosine", description="The learning rate's course after the warm-up."
    )
    weight_decay: float = Field(
        default=0.0, ge=0, description="AdamW's weight decay, applied to matrices only."
    )
    max_grad_norm: float = Field(
        default=1.0, ge=0, description="Clip the gradient to this norm; 0 for no clipping."
    )
    align_features: bool = Field(
        default=False,
        description="Before the first step, fit the vision projector to the labels of the most "
        "frequent queries. A small model then learns in far fewer steps.",
    )


class MemoryOptions(Settings, title="Memory"):
    """The settings that decide how much memory the student takes."""

    lora_rank: int = Field(
        default=0,
        ge=0,
        le=2**13,
        description="Train a LoRA of this rank; 0 trains the whole language model.",
    )
    lora_alpha: float | None = Field(
        default=None, gt=0, description="LoRA's scale. Default: twice --lora-rank."
    )
    activation_checkpointing: bool | None = Field(
        default=None, description="Recompute activations to save memory. Default: on for a GPU."
    )
    shard_student: bool = Field(
        default=False,
        description="Under torchrun, divide the student and its optimizer among the ranks, "
        "with FSDP2.",
    )

    def checkpoints_activations(self, device_type: str) -> bool:
        """Return whether activations are recomputed on this kind of device."""
        if self.activation_checkpointing is None:
            return device_type == "cuda"
        return self.activation_checkpointing

    def _validate(self) -> None:
        if not self.lora_rank:
            self.refuse_non_default("lora_alpha", when="without --lora-rank")


class ValidationOptions(Settings, title="Validation"):
    """What a run is validated on, and how often."""

    val_data: DataFiles | None = Field(
        default=None, description="Held-out samples. The best model on them is kept."
    )
    val_share: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="Or hold out about this share of the data's labelled videos.",
    )
    patience: int | None = Field(
        default=None,
        gt=0,
        description="Stop after this many validations in a row with no new best.",
    )
    val_every: int | None = Field(
        default=None, gt=0, description="Steps between validations. Default: a fifth of a round."
    )
    val_metric: Literal["auto", "miou", "kl"] = Field(
        default="auto",
        description="The metric that picks the best step. "
        "auto is miou if val_data has labels, else kl. With miou, no kl is measured.",
    )

    @property
    def validates(self) -> bool:
        """Whether the run has validation at all."""
        return bool(self.val_data or self.val_share)

    def _validate(self) -> None:
        if self.val_data:
            self.refuse_non_default("val_share", when="with --val-data")
        if not self.validates:
            self.refuse_non_default(
                "val_every", "val_metric", "patience", when="without --val-data or --val-share"
            )


class OutputOptions(Settings, title="Checkpoints and trackers"):
    """What a run starts from, saves and reports."""

    continue_from: UserPath | None = Field(
        default=None,
        description="An earlier run, whose last weights, optimizer and settings this one starts "
        "with.",
    )
    save_every: int | None = Field(
        default=None, gt=0, description="Steps between checkpoints. Default: every half hour."
    )
    keep_checkpoints: int = Field(
        default=2, ge=0, description="How many of the latest checkpoints are kept; 0 for all."
    )
    tensorboard: bool = Field(
        default=False, description="Also write the metrics for TensorBoard, into the run's folder."
    )
    wandb: str | None = Field(
        default=None, description="Also send the metrics to this W&B project."
    )
