"""What the tests' processes would each import by themselves, for the server that they fork from."""

import gc
import importlib

import processes

_OURS = "cli training.run evaluation.evaluate curriculum.select demo.blank"
_THEIRS = """peft filelock torch.distributed.fsdp._fully_shard._fsdp_collectives torch.distributed.tensor._dispatch
torch._inductor.ir transformers.models.smolvlm.modeling_smolvlm transformers.models.auto.video_processing_auto"""

for name in [*(f"video_opd.{name}" for name in _OURS.split()), *_THEIRS.split()]:
    importlib.import_module(name)
processes.spare_needless_work()
gc.freeze()
