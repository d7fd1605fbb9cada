# Trains a teacher of your own with GRPO. The other recipes use the one that the authors published.
# How much data theirs had is not known, so that is this project's choice.
#   torchrun --nproc-per-node 8 -m video_opd train paper/teacher --data timelens-100k.jsonl --videos VIDEOS
student: Qwen/Qwen3-VL-32B-Instruct
method: grpo
reward: aligned-iou # with the format reward, this is Time-R1's, as in the paper
format_reward: 1
# 2,500 samples at random
select: 2500
other_queries: false
trpv: false
dbtp: false
out: runs/paper/teacher

dtype: bfloat16
fps: 2
sets: false
join_rows: false
max_frames: 768
max_frame_tokens: 768
video_tokens: 8192
learning_rate: 1e-6
warmup: 0.03
batch_size: 32
queries_per_video: 1 # so that the batch counts samples
shard_student: true
