# Video-OPD with three rounds of TVDF.
#   torchrun --nproc-per-node 8 -m video_opd train paper/opd-3-rounds --data timelens-100k.jsonl --videos VIDEOS
student: Qwen/Qwen3-VL-8B-Instruct
teacher: williamljz/Video-opd-teacher-Qwen3-VL-32B-GRPO # the authors' own
method: opd
estimator: sampled
temperature: 0.9
select: 2500
other_queries: false
sampler: top-k
rounds: 3
out: runs/paper/opd-3-rounds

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
shard_teacher: true
