# A model teaches itself to work from frames of half the size, and so from a quarter of the video tokens.
# Give a model that already grounds well as both the student and the teacher. No labels are needed.
# It suits events that can still be seen in the small frames. Compare the two models with eval.
# For SmolVLM2, the recipe pooled-tokens loses less.
#   video-opd train fewer-tokens --student MODEL --teacher MODEL --data queries.csv --val-data val.csv --videos VIDEOS
student: runs/short-clips
teacher: runs/short-clips
method: mixed # it recovers more than opd from the poor start that small frames give
out: runs/fewer-tokens

# Set teacher_frame_size to the size at which the model is good, and frame_size to half of that.
teacher_frame_size: 512
frame_size: 256

lora_rank: 16
learning_rate: 5e-4
batch_size: 2
steps: 300
random_windows: 0.75
