# A published grounding model into a 2B student, with LoRA, sized for one GPU.
#   video-opd train single-gpu --data train.jsonl --videos VIDEOS
# It needs no labels. Add --method mixed to check the teacher and to learn from those that you have.
# This teacher's licence allows academic use only. The README has a pair that allows commercial use.
student: Qwen/Qwen3-VL-2B-Instruct
teacher: TencentARC/TimeLens-8B
out: runs/single-gpu

video_tokens: 4096 # the two models' weights take 22 GB; lower this if the rest does not fit
min_frame_tokens: 64 # the fewest that the teacher was trained on
lora_rank: 32
learning_rate: 1e-4
batch_size: 8
