# SmolVLM2-256M learns to place events of about a second in clips of a few seconds, on a CPU.
#   video-opd train short-clips --data train.csv --val-data val.csv --videos VIDEOS
student: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
method: sft
out: runs/short-clips

# 16 tokens a frame. At 128 px, this model's vision tower no longer tells one pose from another.
fps: 4
frame_size: 256
feature_cache: runs/features
prompt: "When is this: {query}?"
answer_format: "{start}-{end}"
max_new_tokens: 10

lora_rank: 16
learning_rate: 5e-4
batch_size: 2
steps: 600
random_windows: 0.75 # or a few dozen videos are learned by heart
