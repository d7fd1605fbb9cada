"""The groups of settings that `train` and `select` are composed of."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from video_opd.config.settings import DataFiles, Group, ModelName, Settings, UserPath
from video_opd.grounding.rewards import REWARDS
from video_opd.utils.errors import UserError

# It is stored, so it may hold no secrets.
_PLAIN_URL = re.compile(
    r"https?://([\w.-]+|\[[\da-fA-F:]+])(:\d{1,5})?(/[\w./~-]*)?(#[\w./:~-]+)?", re.ASCII
)


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def check_url(name: str) -> None:
    if is_url(name) and not _PLAIN_URL.fullmatch(name):
        raise UserError(
            "A server's URL is like http://host:8000. Put a key in the variable VLLM_API_KEY."
        )


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _reward(name: str) -> str:
    if name not in REWARDS and not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError(f"It is one of {', '.join(REWARDS)}, or package.module:function")
    return name


def _routes(value: Any) -> Any:
    """On the command line, experts are written as value=model,value=model."""
    if isinstance(value, str):
        value = dict(pair.partition("=")[::2] for pair in value.split(","))
    if not isinstance(value, dict) or not all(value.values()):
        raise ValueError("It needs the form charades=MODEL,didemo=MODEL")
    return {str(route).strip(): name for route, name in value.items()}


def _columns(value: Any) -> Any:
    if isinstance(value, str):  # a header may have commas of its own
        value = dict(pair.partition("=")[::2] for pair in re.split(r",(?=[\w ]+=)", value))
    if not isinstance(value, Mapping) or not all(str(name).strip() for name in value.values()):
        raise ValueError("It needs the form video=NAME,query=NAME,start=NAME,end=NAME")
    return {str(field).strip(): str(name).strip() for field, name in value.items()}


class TeacherOptions(Settings, title="Teachers"):
    teacher: ModelName | None = Field(
        None, description="The frozen model that scores its answers, or a vLLM server's URL."
    )
    experts: Annotated[dict[str, ModelName], BeforeValidator(_routes)] = Field(
        {},
        description="Teachers for some samples, as charades=MODEL,didemo=MODEL. The teacher takes the rest.",
    )
    route_by: str = Field("source", description="The field of a sample that names its expert.")
    teacher_fps: float | None = Field(
        None, gt=0, description="The teachers' fps, if it is not the student's."
    )
    teacher_video_tokens: int | None = Field(None, gt=0, description="The same for video_tokens.")
    teacher_max_frames: int | None = Field(None, gt=0, description="The same for max_frames.")
    teacher_frame_size: int | None = Field(
        None,
        gt=0,
        le=8192,
        description="The teachers' frame_size. Default: a trained teacher's own, else the student's.",
    )
    teacher_model: str | None = Field(
        None, description="The model's name, if the teacher's URL is an OpenAI-compatible chat API."
    )
    teacher_hint: Literal["zoom", "marks"] | None = Field(
        None,
        description="Spend the teacher's whole budget near each moment, or mark the frames inside it.",
    )
    teacher_average: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Move the teacher, a copy of the student, this share towards it in each step.",
    )
    teacher_bits: Annotated[Literal[4, 8] | None, BeforeValidator(_whole)] = Field(
        None,
        description="Quantise the teachers' language model to 8 or 4 bits. Needs bitsandbytes.",
    )
    shard_teacher: bool = Field(
        False, description="Under torchrun, give each rank only a part of the teachers."
    )
    teacher_timeout: float = Field(
        120.0, gt=0, le=10**6, description="Seconds to wait for a served teacher's reply."
    )
    teacher_retries: int = Field(
        8, ge=0, description="Further tries, at growing intervals, before a run saves and stops."
    )

    @property
    def names(self) -> list[str]:
        return [name for name in (self.teacher, *self.experts.values()) if name]

    @property
    def served(self) -> bool:
        return any(map(is_url, self.names))

    def applied_to(self, options: Group) -> Group:
        """The student's options, with what the teachers see instead."""
        own = {
            name: getattr(self, f"teacher_{name}") for name in ("fps", "video_tokens", "max_frames")
        }
        changes = {name: value for name, value in own.items() if value}

        # A teacher that was trained at one size is poor at another, so the student's size is only its fallback.
        changes["frame_size"] = self.teacher_frame_size
        changes["subsecond_times"] = None
        if self.teacher_frame_size:
            changes |= {"min_frame_tokens": None, "max_frame_tokens": None}
        return options.model_copy(update=changes)

    def _check_fit(self) -> None:
        if not self.experts:
            self.refuse_changes("route_by", "without --experts")
        if self.names and not self.served:
            self.refuse_changes(
                "teacher_timeout teacher_retries teacher_model", "without a served teacher"
            )
        if self.served and all(map(is_url, self.names)):
            self.refuse_changes("teacher_bits shard_teacher", "to a served teacher")
        if self.teacher_average:
            self.refuse_changes("experts teacher_bits shard_teacher", "with --teacher-average")
        if self.teacher_bits and self.shard_teacher:
            raise ValueError(
                "A quantised teacher cannot be sharded. Give --teacher-bits or --shard-teacher"
            )
        for name in self.names:
            check_url(name)


class CheckOptions(Settings, title="Teacher check"):
    teacher_check: Literal["agreement", "shift", "both", "label", "none"] | None = Field(
        None,
        description="Distil a query only if the teacher's answers agree, follow a moved video, or both. "
        "A label decides where there is one. Default: both for mixed, else none.",
    )
    check_threshold: float = Field(
        0.6, ge=0, le=1, description="The IoU at which the teacher passes with no label."
    )


class SelectionOptions(Settings, title="Selection"):
    trpv: bool = Field(
        True, description="Keep only samples that the teacher gets right. Default: on."
    )
    teacher_predictions: int = Field(
        4, gt=0, le=10**4, description="Spans that the teacher samples; its IoU is their mean."
    )
    teacher_threshold: float = Field(
        0.5, ge=0, le=1, description="The IoU at which the teacher counts as right."
    )
    dbtp: bool = Field(
        True, description="Choose by disagreement with the teacher, not at random. Default: on."
    )
    disagreement: Literal["iou", "kl"] = Field(
        "iou",
        description="The teacher's IoU minus the student's, or the reverse KL over the student's answer.",
    )
    sampler: Literal["top-k", "dsus", "bbds", "gwds"] = Field(
        "top-k",
        description="The largest disagreements, or evenly along their order, by buckets, or around 0.9.",
    )
    coupling: bool = Field(
        False,
        description="Choose 90% that the student fails and 10% that it solves, and skip good rollouts.",
    )
    score_cache: UserPath | None = Field(
        None,
        description="Where scores are kept for reuse. Default: video-opd-scores, beside --out.",
    )

    @property
    def measures(self) -> set[str]:
        """What selection must find out about a sample."""
        by_iou = self.coupling or (self.dbtp and self.disagreement == "iou")
        needed = {
            "teacher_iou": self.trpv or by_iou,
            "student_iou": by_iou,
            "kl": self.dbtp and not by_iou,
        }
        return {measure for measure, is_needed in needed.items() if is_needed}

    def check_teachers(self, teachers: TeacherOptions, temperature: float) -> None:
        if self.measures and not teachers.names:
            raise ValueError(
                "Selection needs a teacher: give --teacher, or --no-trpv --no-dbtp to choose at random"
            )
        if teachers.served and "kl" in self.measures:
            raise ValueError(
                "--disagreement kl needs the whole vocabulary, which a served teacher does not send"
            )
        if teachers.served and "teacher_iou" in self.measures and temperature > 2:
            raise ValueError("A server samples at a --temperature of at most 2")

    def check_switches(self, checked: bool) -> None:
        if self.coupling:
            self.refuse_changes(
                "trpv teacher_threshold dbtp disagreement sampler", "with --coupling"
            )
        if not self.dbtp:
            self.refuse_changes("disagreement sampler", "with --no-dbtp")
        if not self.trpv and not checked:
            self.refuse_changes("teacher_threshold", "with --no-trpv")


class RoundOptions(Settings, title="Selection"):
    select: int | None = Field(
        None, gt=0, description="Train on this many samples, chosen by TVDF. Default: all."
    )
    rounds: int = Field(
        1,
        gt=0,
        le=10**4,
        description="Times to select and train, each with the student as it then is.",
    )
    other_queries: bool = Field(
        True,
        description="Also train on the other teacher-reliable queries of a chosen video. Default: on.",
    )


class StudentOptions(Settings):
    student: ModelName = Field(description="The model to train: a hub name or a folder.")
    data: DataFiles = Field(
        description="The training samples: a table, a tool's export or a published set. Repeat it to join files. "
        "With only --videos, train has the teacher label them."
    )
    videos: UserPath | None = Field(
        None, description="The videos' folder. Default: beside the data."
    )


class ColumnOptions(Settings, title="Labels"):
    columns: Annotated[dict[str, str], BeforeValidator(_columns)] = Field(
        {}, description="Your own headers, as video=NAME,query=NAME,start=NAME,end=NAME."
    )


class RowOptions(ColumnOptions, title="Labels"):
    join_rows: bool | None = Field(
        None,
        description="Take the rows of one video and query as its occurrences. Default: on, except in published sets.",
    )
    negatives: float = Field(
        0.0,
        ge=0,
        le=100,
        description="Guess this many absent queries for each real one, from other videos' queries.",
    )


class LabelOptions(Settings, title="Labels"):
    min_confidence: float = Field(
        0.5, ge=0, le=1, description="Leave out model-labelled rows under this confidence."
    )
    exhaustive_labels: bool = Field(
        False,
        description="Every occurrence of a labelled query is labelled, so the rest of its video teaches none.",
    )


class SamplingOptions(Settings, title="Sampling"):
    temperature: float = Field(
        0.9, gt=0, description="For sampling, and for all scores of sampled answers."
    )
    seed: int = Field(
        0, ge=0, lt=2**63, description="For selection, the data's order, rollouts and LoRA's start."
    )


class ObjectiveOptions(Settings, title="Objectives"):
    estimator: Literal["exact", "sampled"] = Field(
        "exact",
        description="The reverse KL: over the whole vocabulary, or at the sampled token as in the paper.",
    )
    rollouts: int | None = Field(
        None, gt=0, le=10**4, description="Answers sampled for a query. Default: 1, and 8 for grpo."
    )
    teacher_loss: Literal["reverse-kl", "forward-kl", "jensen-shannon", "spans"] | None = Field(
        None,
        description="What a teacher teaches by. spans takes its answers as labels, and works with any teacher. "
        "Default: spans for mixed, else reverse-kl.",
    )
    teacher_weight: float | None = Field(
        None,
        ge=0,
        description="The weight of the teacher's term beside the labels'. Default: 1 for mixed, 0 for grpo.",
    )
    reward: Annotated[str, AfterValidator(_reward)] = Field(
        "iou",
        description="grpo's reward: iou, aligned-iou, wasserstein, or your own package.module:function.",
    )
    format_reward: float = Field(
        0.0, ge=0, le=10**9, description="What grpo adds for an answer in the form asked for."
    )
    reference_kl: float = Field(
        0.0, ge=0, description="The weight of grpo's KL to the starting model."
    )
    self_teaching: bool = Field(
        True,
        description="In mixed, the student's own checked answers teach where the teacher fails. Default: on.",
    )


class BatchOptions(Settings, title="Steps and batches"):
    steps: int | None = Field(
        None, gt=0, le=10**9, description="Exactly this many steps, repeating the data as needed."
    )
    epochs: int = Field(
        1, gt=0, le=10**6, description="Passes over each round's data, unless steps is given."
    )
    batch_size: int = Field(
        8,
        gt=0,
        le=10**6,
        description="Videos in a step. They run one by one, so it costs no memory.",
    )
    queries_per_video: int | None = Field(
        None,
        gt=0,
        description="A video with more queries counts as several. 1 makes a batch count samples.",
    )
    label_share: float = Field(
        0.25,
        ge=0,
        lt=1,
        description="The least share of a batch that mixed keeps for labelled videos.",
    )
    random_windows: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The share of videos to show from a random time on, and round to it.",
    )


class OptimizerOptions(Settings, title="Optimizer"):
    learning_rate: float | None = Field(
        None,
        gt=0,
        description="Default: 1e-6 for an 8B model, more for a narrower one and for LoRA.",
    )
    warmup: float = Field(
        0.03, ge=0, le=1, description="The share of a round's steps over which the rate rises."
    )
    schedule: Literal["cosine", "constant"] = Field(
        "cosine", description="The rate after the warm-up."
    )
    weight_decay: float = Field(0.0, ge=0, description="AdamW's, on matrices only.")
    max_grad_norm: float = Field(
        1.0, ge=0, description="Clip the gradient to this norm; 0 for no clipping."
    )


class MemoryOptions(Settings, title="Memory"):
    lora_rank: int = Field(
        0,
        ge=0,
        le=2**13,
        description="Train a LoRA of this rank; 0 trains the whole language model.",
    )
    lora_alpha: float | None = Field(
        None, gt=0, description="LoRA's scale. Default: twice --lora-rank."
    )
    activation_checkpointing: bool | None = Field(
        None, description="Recompute activations to save memory. Default: on for a GPU."
    )
    shard_student: bool = Field(
        False,
        description="Under torchrun, divide the student and its optimizer among the ranks, with FSDP2.",
    )


class ValidationOptions(Settings, title="Validation"):
    val_data: DataFiles | None = Field(
        None, description="Held-out samples. The best model on them is kept."
    )
    val_share: float = Field(
        0.0, ge=0, lt=1, description="Or hold out about this share of the data's labelled videos."
    )
    patience: int | None = Field(
        None, gt=0, description="Stop after this many validations in a row with no new best."
    )
    val_every: int | None = Field(
        None, gt=0, description="Steps between validations. Default: a fifth of a round."
    )
    val_metric: Literal["auto", "miou", "kl"] = Field(
        "auto",
        description="What best means. auto is miou if val_data has labels, else kl. miou measures no kl.",
    )

    @property
    def validates(self) -> bool:
        return bool(self.val_data or self.val_share)

    def _check_fit(self) -> None:
        if self.val_data:
            self.refuse_changes("val_share", "with --val-data")
        if not self.validates:
            self.refuse_changes(
                "val_every val_metric patience", "without --val-data or --val-share"
            )


class OutputOptions(Settings, title="Checkpoints and trackers"):
    continue_from: UserPath | None = Field(
        None,
        description="An earlier run, whose last weights, optimizer and settings this one starts with.",
    )
    save_every: int | None = Field(
        None, gt=0, description="Steps between checkpoints. Default: half an hour's."
    )
    keep_checkpoints: int = Field(
        2, ge=0, description="How many of the latest checkpoints stay; 0 for all."
    )
    tensorboard: bool = Field(
        False, description="Also write the metrics for TensorBoard, into the run's folder."
    )
    wandb: str | None = Field(None, description="Also send the metrics to this W&B project.")
