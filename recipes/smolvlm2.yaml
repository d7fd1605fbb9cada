# SmolVLM2-500M into SmolVLM2-256M, on real footage, small enough for a CPU. docs/benchmarks.md has the result.
#
#   video-opd train smolvlm2 --videos FOOTAGE --val-data HELD_OUT --val-every 18
#
# The queries in smolvlm2.jsonl are model-written and have no labels. They are about nine public clips,
# which you put in FOOTAGE/clips: woman_dog, cups, blocks, coffee, juggle and bed_jumping from
# facebookresearch/sam2, bottles and sign_language from intel-iot-devkit/sample-videos, and a CC0 clip of a
# puppy. For your own footage, give --data.
student: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
teacher: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
data: recipes/smolvlm2.jsonl
out: runs/smolvlm2

# A frame is 64 tokens at the models' own 512 pixels. Smaller frames blind them, so take few instead.
video_tokens: 256
max_new_tokens: 24
feature_cache: runs/features

lora_rank: 16
learning_rate: 3e-4
batch_size: 3
steps: 18
warmup: 0.1
