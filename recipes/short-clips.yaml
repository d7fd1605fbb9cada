# SmolVLM2-256M learns to place events of about a second, on a CPU. It suits a few fixed queries
# that each happen once in a clip, and are labelled there.
#   video-opd train short-clips --data train.csv --val-data val.csv --videos VIDEOS
# If only some clips are labelled, add --method mixed, and give the student as the --teacher too.
student: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
method: sft
out: runs/short-clips

# Below its own 512 px, this model's vision tower no longer tells one pose from another.
fps: 2
frame_size: 512
feature_cache: runs/features
prompt: "When is this: {query}?"
answer_format: "{start}-{end}"
max_new_tokens: 10

# A small model cannot find a frame among many, so it sees four at a time, at every offset.
window: 2
window_stride: 0.5
sets: true
single_span: true
exhaustive_labels: true

align_features: true
time_smoothing: 0.15
lora_rank: 16
learning_rate: 4e-4
batch_size: 1
steps: 1200
