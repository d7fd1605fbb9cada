"""The one configuration of a training run, from Python, a YAML file or the command line."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, model_validator

from video_opd.errors import UserError
from video_opd.files import check_version
from video_opd.settings import ModelOptions, UserPath

ModelName = Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name)]


class TrainConfig(ModelOptions):
    """Every setting of `train`. The command line has a flag for each."""

    student: ModelName = Field(description="The model to train: a hub name or a folder.")
    teacher: ModelName | None = Field(None, description="The frozen model that scores its answers.")
    data: UserPath = Field(description="The training samples.")
    videos: UserPath | None = Field(None, description="The videos' folder. Default: beside the data.")
    out: UserPath = Field(description="A new folder for the run.")

    method: Literal["opd", "sft"] = Field("opd", description="opd distils and needs no labels; sft learns the labels.")
    estimator: Literal["exact", "sampled"] = Field(
        "exact", description="opd's KL: over the whole vocabulary, or at the sampled token as in the paper."
    )
    rollouts: int = Field(1, gt=0, description="Answers sampled for each query.")
    temperature: float = Field(0.9, gt=0, description="For sampling, and for both models in the loss.")

    steps: int | None = Field(None, gt=0, description="Exactly this many steps, repeating the data as needed.")
    epochs: int = Field(1, gt=0, description="Passes over the data, unless steps is given.")
    batch_size: int = Field(8, gt=0, description="Videos in a step. They run one by one, so it costs no memory.")
    learning_rate: float | None = Field(
        None, gt=0, description="Default: 1e-6 for an 8B model, more for a narrower one and for LoRA."
    )
    warmup: float = Field(0.03, ge=0, le=1, description="The share of steps over which the rate rises.")
    schedule: Literal["cosine", "constant"] = Field("cosine", description="The rate after the warm-up.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's, on matrices only.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip the gradient to this norm; 0 for no clipping.")
    lora_rank: int = Field(0, ge=0, description="Train a LoRA of this rank; 0 trains the whole language model.")
    lora_alpha: float | None = Field(None, gt=0, description="Default: twice the rank.")
    activation_checkpointing: bool | None = Field(
        None, description="Recompute activations to save memory. Default: on for a GPU."
    )
    seed: int = Field(0, ge=0, lt=2**63, description="For the data's order, the rollouts and LoRA's start.")

    val_data: UserPath | None = Field(None, description="Held-out samples. The best model on them is kept.")
    val_every: int | None = Field(None, gt=0, description="Steps between validations. Default: a fifth of the run.")
    val_metric: Literal["auto", "miou", "kl"] = Field(
        "auto", description="What best means. auto is miou if val_data has labels, else kl."
    )
    save_every: int | None = Field(None, gt=0, description="Steps between checkpoints. Default: none.")

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.method == "opd" and self.teacher is None:
            raise ValueError("The method opd needs a teacher: give --teacher, or train on labels with --method sft")
        needs = {
            "teacher": (self.method == "opd", "--method opd"),
            "estimator": (self.method == "opd", "--method opd"),
            "rollouts": (self.method == "opd", "--method opd"),
            "temperature": (self.method == "opd", "--method opd"),
            "lora_alpha": (self.lora_rank, "--lora-rank"),
            "val_every": (self.val_data, "--val-data"),
            "val_metric": (self.val_data, "--val-data"),
        }
        for name, (met, other) in needs.items():
            if not met and getattr(self, name) != TrainConfig.model_fields[name].default:
                raise ValueError(f"The setting {name!r} does nothing without {other}. Leave it out")
        if self.val_metric == "kl" and self.teacher is None:
            raise ValueError("Validating by kl needs a teacher. Use --val-metric miou")
        return self


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a YAML file, such as a recipe or a run's config.yaml."""
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise UserError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold one setting a line, such as 'steps: 100'.")
    values = {str(name).replace("-", "_"): value for name, value in values.items()}
    check_version(values, path)
    return values
