"""vLLM's turn at evaluation, run by the Python of its own environment."""

from itertools import count

from benchmarks.speed.job import ANSWER_TOKENS, QUERIES, Job, Turns, decode

_VIDEOS = 4  # a turn, so that it can batch across them


def main(job: Job, turns: Turns) -> None:
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(job.path / "student"),
        dtype="float32" if job.device == "cpu" else "bfloat16",
        # A CPU's memory is shared with the other contenders, and its build here has no compiler.
        **({"gpu_memory_utilization": 0.2, "enforce_eager": True} if job.device == "cpu" else {}),
        max_model_len=2 * job.video_tokens,
        max_num_batched_tokens=4 * job.video_tokens,
        enable_prefix_caching=True,
        limit_mm_per_prompt={"video": 1, "image": 0},
        mm_processor_kwargs={"do_resize": False},
    )
    tokenizer, prompt, names = (
        engine.get_tokenizer(),
        (job.path / "prompt.txt").read_text(),
        count(),
    )
    chat = "<|im_start|>user\n<|vision_start|><|video_pad|><|vision_end|>{}<|im_end|>\n<|im_start|>assistant\n"
    sampling = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    while True:
        asked = []
        for _ in range(_VIDEOS):
            frames = decode(job.video)
            timing = {
                "fps": 2,
                "frames_indices": [*range(len(frames))],
                "total_num_frames": len(frames),
            }
            timing |= {"duration": len(frames) / 2, "do_sample_frames": False}
            # Under a new name it is a new video, whose queries share its prefix. A name also spares it the hashing.
            video = {
                "multi_modal_data": {"video": (frames, timing)},
                "multi_modal_uuids": {"video": str(next(names))},
            }
            asked += [
                video | {"prompt": chat.format(prompt.replace("{query}", q))}
                for q in QUERIES[: job.queries]
            ]
        *_, last = engine.generate(asked, sampling, use_tqdm=False)
        turns.seen["video_tokens"] = last.prompt_token_ids.count(
            tokenizer.convert_tokens_to_ids("<|video_pad|>")
        )
        turns.seen["answer_tokens"] = len(last.outputs[0].token_ids)
        if last.num_cached_tokens < job.video_tokens:
            raise SystemExit("Its queries did not share the video, so this would understate it.")
        turns.end(share=_VIDEOS)


if __name__ == "__main__":
    main(Job.given(), Turns())
