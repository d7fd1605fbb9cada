# A model from short-clips teaches itself to work from a quarter of the video tokens. It keeps its
# large frames, whose tokens are averaged in fours. No training labels are needed.
#   video-opd train pooled-tokens --student MODEL --teacher MODEL --data queries.csv --val-data val.csv --videos VIDEOS
student: runs/short-clips
teacher: runs/short-clips
method: mixed
out: runs/pooled-tokens

pooled_tokens: 16
feature_cache: runs/features # the student and its teacher share one encoding of each frame
exhaustive_labels: true

time_smoothing: 0.15
lora_rank: 16
learning_rate: 2e-4 # half that of short-clips, since the student starts near its teacher
batch_size: 1
steps: 1200
