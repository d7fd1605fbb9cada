# SmolVLM2-256M learns your labels, on a CPU. What it makes can then be the teacher for unlabelled videos.
#   video-opd train smolvlm2-sft --data train.csv --val-data val.csv --videos VIDEOS
student: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
method: sft
out: runs/smolvlm2-sft

# Eight frames, at 64 tokens each: enough for videos of up to about half a minute. A frame takes a CPU
# seconds to encode, so steps are slow until each video has been seen once and is in runs/features.
# Give eval and ground --feature-cache runs/features to use that too.
fps: 1
video_tokens: 512
feature_cache: runs/features
prompt: "When is {query} shown? Answer with its start and end in seconds."
answer_format: "{start:.0f} - {end:.0f}"
max_new_tokens: 12

lora_rank: 16
learning_rate: 5e-4
batch_size: 2
steps: 40
warmup: 0.1
