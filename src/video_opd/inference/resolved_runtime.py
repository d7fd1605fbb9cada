"""How a model would run on this machine, which a stored answer's key needs before it is loaded."""

from dataclasses import dataclass
from typing import Self

from video_opd.backends.vllm import ServedFiles
from video_opd.config.model import RuntimeOptions
from video_opd.distributed.devices import pick_device, pick_dtype
from video_opd.models.files import ModelFiles


@dataclass(frozen=True)
class ResolvedRuntime:
    """What --dtype and --engine come to for one model, on this machine."""

    dtype: str
    engine: str  # whoever asks for the plain path wants it as a second opinion

    @classmethod
    def of(cls, files: ModelFiles, options: RuntimeOptions) -> Self:
        """Return how the model would run with these options."""
        if isinstance(files, ServedFiles):
            return cls(dtype="served", engine="served")  # the server has chosen its own

        dtype = pick_dtype(options.dtype, pick_device(options.device))
        is_fast = options.engine == "auto" and files.family is not None
        return cls(str(dtype).removeprefix("torch."), "fast" if is_fast else "plain")
