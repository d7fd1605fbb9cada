# The published grounding models, and what each was trained to be shown and asked.
# docs/reference/models.md says where each value comes from, and profiles.py what the keys mean.
#
# A prompt must match to the letter. Whatever is left out has the default of `InputSpec`, whose
# prompt and answer format are TimeLens's.

- names: [TencentARC/TimeLens-8B]
  restriction: &timelens_licence allows academic use only, and no use in the European Union
  inputs:
    fps: 2
    video_tokens: 14336
    max_frames: 448
    min_frame_tokens: 64

- names: [TencentARC/TimeLens-7B]
  restriction: *timelens_licence
  caveat: >-
    needs its own processor, which writes a timestamp before each frame. That takes
    --trust-remote-code, and has never been run with video-opd
  inputs:
    fps: 2
    video_tokens: 14336
    max_frames: 448
    min_frame_tokens: 64
  without_sets:
    prompt: >-
      You are given a video with multiple frames. The numbers before each video frame indicate its
      sampling timestamp (in seconds). Please find the visual event described by the sentence
      '{query}', determining its starting and ending times. The format should be: 'The event
      happens in <start time> - <end time> seconds'.
  with_sets:
    # It has no prompt for several spans, so this is ours, after its preamble.
    prompt: >-
      You are given a video with multiple frames. The numbers before each video frame indicate its
      sampling timestamp (in seconds). Please find every occurrence of the visual event described
      by the sentence '{query}', determining the starting and ending times of each. The format
      should be: 'The event happens in <start time> - <end time>, <start time> - <end time>
      seconds'. If it does not occur, answer 'none'.

- names: [MCG-NJU/TimeLens2-2B, MCG-NJU/TimeLens2-4B, MCG-NJU/TimeLens2-8B]
  restriction: >-
    is unclear: its README says Apache-2.0, but its LICENSE file allows academic use only, and no
    use in the European Union
  inputs:
    sets: true
  with_sets: # as in its training
    prompt: |
      You are given a video.
      Task: temporal retrieval.
      Given the query: "{query}", return ALL time spans (in seconds) where the query is relevant.
      Output format MUST be a JSON array of [start, end] pairs, e.g. [[0, 3.5], [10, 12]].
    answer_format: "[[{start}, {end}]]"
    strip_full_stop: true
    max_new_tokens: 256
    fps: 2
    video_tokens: 16384
    max_frames: 512
  without_sets: # as in its evaluation on TimeLens-Bench
    fps: 4
    video_tokens: 128000
    max_frames: 2048
    max_frame_tokens: 400

- names: [OraRL/Video-ORA-4B, OraRL/Video-ORA-9B]
  inputs: # as in its evaluation on TimeLens-Bench
    prompt: >-
      To accurately pinpoint the event "{query}" in the video, determine the precise time period of
      the event. Provide the start and end times (in seconds) in the format "start time to end
      time" within <answer> </answer> tags. Example: <answer> 12 to 18 </answer>
    answer_format: "<answer> {start} to {end} </answer>"
    strip_full_stop: true
    thinking: false
    fps: 4
    video_tokens: 128000
    max_frames: 2048
    max_frame_tokens: 400 # 409,600 pixels
