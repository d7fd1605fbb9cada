"""This contender is vLLM, at evaluation only. The Python of its own environment runs it."""

from itertools import count
from typing import Any

from benchmarks.speed.job import ANSWER_TOKENS, MODEL_FPS, QUERIES, Job, Turns, decode_plainly

_VIDEOS_PER_TURN = 4  # so that it can batch across them
_CHAT = (
    "<|im_start|>user\n<|vision_start|><|video_pad|><|vision_end|>{}<|im_end|>\n"
    "<|im_start|>assistant\n"
)


def main(job: Job, turns: Turns) -> None:
    """Answer the queries about a few videos in each turn, until the driver ends the process."""
    from vllm import SamplingParams

    engine = _start_engine(job)
    video_token_id = engine.get_tokenizer().convert_tokens_to_ids("<|video_pad|>")
    # Random weights would end an answer anywhere, so its length is fixed.
    sampling = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    prompt = (job.path / "prompt.txt").read_text()

    video_numbers = count()
    while True:
        requests = []
        for _ in range(_VIDEOS_PER_TURN):
            requests += _requests_for_video(job, prompt, str(next(video_numbers)))
        last_output = engine.generate(requests, sampling, use_tqdm=False)[-1]

        turns.work_done["video_tokens"] = last_output.prompt_token_ids.count(video_token_id)
        turns.work_done["answer_tokens"] = len(last_output.outputs[0].token_ids)
        # The last query follows others about its video, so it must have found that in the cache.
        if last_output.num_cached_tokens < job.video_tokens:
            raise SystemExit("Its queries did not share the video, so this would understate it.")
        turns.end(videos=_VIDEOS_PER_TURN)


def _start_engine(job: Job) -> Any:
    from vllm import LLM

    device_options: dict[str, object] = {"dtype": "bfloat16"}
    if job.device == "cpu":
        # The other contenders need memory too, and the plain CPU build has no compiler.
        device_options = {"dtype": "float32", "gpu_memory_utilization": 0.2, "enforce_eager": True}

    return LLM(
        str(job.path / "student"),
        max_model_len=2 * job.video_tokens,
        max_num_batched_tokens=4 * job.video_tokens,
        enable_prefix_caching=True,
        limit_mm_per_prompt={"video": 1, "image": 0},
        mm_processor_kwargs={"do_resize": False},
        **device_options,
    )


def _requests_for_video(job: Job, prompt: str, video_name: str) -> list[dict[str, Any]]:
    """Decode the job's video, and return a request for each query about it."""
    frames = decode_plainly(job.video)
    # Qwen3-VL writes each frame's time into the prompt, and takes the times from this.
    metadata = {
        "fps": MODEL_FPS,
        "frames_indices": list(range(len(frames))),
        "total_num_frames": len(frames),
        "duration": len(frames) / MODEL_FPS,
        "do_sample_frames": False,
    }

    # Under a new name it is a new video to vLLM, and only its own queries share its prefix. A name
    # also spares vLLM the hashing of the pixels.
    video = {
        "multi_modal_data": {"video": (frames, metadata)},
        "multi_modal_uuids": {"video": video_name},
    }

    requests = []
    for query in QUERIES[: job.queries]:
        chat = _CHAT.format(prompt.replace("{query}", query))
        requests.append({**video, "prompt": chat})
    return requests


if __name__ == "__main__":
    main(Job.from_environment(), Turns())
