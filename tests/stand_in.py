"""A server on loopback that answers as vLLM 0.35 does, with a small model in plain transformers."""

import base64
import hashlib
import io
import json
import os
import shlex
import subprocess
import threading
import time
from contextlib import suppress
from copy import deepcopy
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import httpx
import numpy as np
import safetensors.torch
import torch
import transformers
from peft import PeftModel
from PIL import Image
from processes import free_port
from transformers.video_utils import VideoMetadata

from video_opd.models.repairs import repair_chat, repair_time

CHAT = "/v1/chat/completions"
GENERATE = "/inference/v1/generate"

_MAX_PIXELS_TO_RUN = 10**7
_VIDEO_TOKEN_TYPE = 2


class Refusal(Exception):
    """An HTTP error, as the server sends it."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class StandIn:
    """Serves the model in a folder until `stop`. It knows the few flags of vLLM's that it names.

    A test makes it misbehave through these attributes:

    - `flags`: remove one that a real server must be started with.
    - `key`: the API key that it demands.
    - `encoder_cache`: the most tokens that a video may have.
    - `quirks`: any of "logits", "ignores times", "outer markers", "shifted" and "nan".
    - `faults`: for the next requests to GENERATE, each a status, "slow", "cut", "abort",
      "error" or None.
    """

    def __init__(self, folder, *flags):
        self.flags = {"--enable-scale-out", "--trust-request-mm-kwargs"}
        self.key = None
        self.encoder_cache = 16384
        self.quirks = set()
        self.faults = []
        self.requests = []  # the route and the body of each so far

        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        if "--no-mm-device-do-normalize" not in flags:
            # vLLM then normalises a video's frames with the settings for images.
            image_processor = self._processor.image_processor
            self._processor.video_processor.image_mean = tuple(image_processor.image_mean)
            self._processor.video_processor.image_std = tuple(image_processor.image_std)

        flag_values = dict(pairwise(flags))
        self._load_models(str(folder), flag_values)
        self._caches_videos = flag_values.get("--mm-processor-cache-gb") != "0"
        self._cached_videos = {}

        self._lock = threading.Lock()
        self._port = 0
        self.start()

    def start(self):
        """Listen on a free port, or after a `stop` on the same port again."""
        self._http = ThreadingHTTPServer(("127.0.0.1", self._port), _Handler)
        self._http.stand_in = self
        self._port = self._http.server_port
        self.url = f"http://127.0.0.1:{self._port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, route, body, authorization):
        """Return the reply to a request, or raise a `Refusal`."""
        self.requests.append((route, body))
        if route == "/version":  # which needs no key
            return {"version": "0.35.0"}
        if self.key and authorization != f"Bearer {self.key}":
            raise Refusal(401, f"Unauthorized: {authorization}")
        if route == "/v1/models":
            return {"data": self.cards}
        if route != CHAT and "--enable-scale-out" not in self.flags:
            raise Refusal(403, "Scale-out endpoints are disabled.")

        with self._lock, torch.no_grad():
            if route == CHAT:
                return self._chat(body)
            if route == GENERATE:
                return self._generate(body)
            return self._render(body)

    def _load_models(self, folder, flag_values):
        network = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
        repair_time(network)
        self._config = network.config
        self._max_tokens = int(flag_values.get("--max-model-len", 32768))

        self._networks = {folder: network}
        self.cards = [
            {"id": folder, "root": folder, "parent": None, "max_model_len": self._max_tokens}
        ]

        if "--lora-modules" in flag_values:
            name, path = flag_values["--lora-modules"].split("=")
            adapted = PeftModel.from_pretrained(deepcopy(network), path)
            self._networks[name] = adapted.merge_and_unload()
            self.cards.append({"id": name, "root": path, "parent": folder, "max_model_len": None})

    def _chat(self, body):
        *system_messages, user_message = body["messages"]
        video_part, text_part = user_message["content"]
        cache_key = json.dumps([video_part["uuid"], body["media_io_kwargs"]])
        video_url = video_part["video_url"] or self._cached_videos.get(cache_key)
        if not video_url:
            raise Refusal(400, "Cache miss for video at index 0 but data is not provided.")

        pixel_count = _pixel_count(video_url["url"])
        if pixel_count > _MAX_PIXELS_TO_RUN:
            # The probe with the longest video would take seconds, and its reply is not used.
            pixels_per_token = 2 * (2 * self._processor.video_processor.patch_size) ** 2
            self._check_encoder_cache(pixel_count // pixels_per_token)
            return {"prompt_token_ids": [self._config.video_token_id, 0]}

        if self._caches_videos:
            self._cached_videos[cache_key] = video_url

        message = {"content": [video_part | {"video_url": video_url}, text_part]}
        rendered = self._render(body | {"messages": [*system_messages, message]})
        return self._generate(body | rendered | {"sampling_params": body})

    def _render(self, body):
        has_media_options = body.get("media_io_kwargs") or body.get("mm_processor_kwargs")
        if has_media_options and "--trust-request-mm-kwargs" not in self.flags:
            raise Refusal(
                400,
                "Start the server with --trust-request-mm-kwargs only when clients are trusted.",
            )

        *system_messages, user_message = body["messages"]
        video_part, text_part = user_message["content"]
        video_options = body.get("media_io_kwargs", {}).get("video", {})
        if "ignores times" in self.quirks:
            video_options = {}
        frames, metadata = _read_video(video_part["video_url"]["url"], video_options)

        message = {"role": "user", "content": [{"type": "video"}, text_part]}
        messages = [*system_messages, message]
        chat = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(
            text=[repair_chat(self._processor, chat)],
            videos=[[frames]],
            video_metadata=[[metadata]],
            do_sample_frames=False,
            return_tensors="pt",
            **body.get("mm_processor_kwargs", {}),
        )

        token_ids = inputs["input_ids"][0].tolist()
        if "outer markers" in self.quirks:
            self._add_outer_markers(token_ids)

        video_hash = hashlib.sha256(json.dumps([video_part, video_options]).encode()).hexdigest()
        return {"token_ids": token_ids, "features": self._features(inputs, token_ids, video_hash)}

    def _add_outer_markers(self, token_ids):
        """Wrap the whole video in one more pair of markers, as transformers did before 5.25."""
        # The video begins with its first time stamp, such as "<0.2 seconds>".
        start = token_ids.index(self._processor.tokenizer.encode("<")[0])
        token_ids.insert(start, self._config.vision_start_token_id)

        end = len(token_ids) - token_ids[::-1].index(self._config.vision_end_token_id)
        token_ids.insert(end, self._config.vision_end_token_id)

    def _features(self, inputs, token_ids, video_hash):
        """Return a video's tensors and its place in the prompt, in vLLM's form."""
        tensors = {}
        for name, value in inputs.items():
            if name.startswith(("pixel", "video_grid", "second")):
                tensors[name] = value

        indices = np.flatnonzero(np.array(token_ids) == self._config.video_token_id).tolist()
        placeholder = {"offset": indices[0], "length": indices[-1] - indices[0] + 1}
        return {
            "mm_hashes": {"video": [video_hash]},
            "mm_placeholders": {"video": [placeholder]},
            "kwargs_data": {"video": [base64.b64encode(safetensors.torch.save(tensors)).decode()]},
        }

    def _generate(self, body):
        prompt = body["token_ids"]
        sampling = body["sampling_params"]
        if sampling.get("temperature", 1) > 2:
            raise Refusal(400, "temperature must be in [0, 2]")
        if len(prompt) + sampling["max_tokens"] > self._max_tokens:
            raise Refusal(400, f"This model's maximum context length is {self._max_tokens} tokens")
        self._check_encoder_cache(prompt.count(self._config.video_token_id))

        (encoded_tensors,) = body["features"]["kwargs_data"]["video"]
        video_tensors = safetensors.torch.load(base64.b64decode(encoded_tensors))
        logits_of = partial(self._logits, body["model"], video_tensors)

        reply = {"prompt_token_ids": prompt if body.get("return_token_ids") else None}
        if sampling.get("prompt_logprobs") is not None:
            reply["choices"] = [{"finish_reason": "length"}]
            return reply | self._prompt_scores(prompt, logits_of(prompt), sampling)

        # The one token of a request that only warms the cache is not worth a pass.
        answers = [[0]]
        if "stop_token_ids" in sampling:
            rng = torch.Generator().manual_seed(sampling.get("seed", 0))
            answer_count = sampling.get("n", 1)
            answers = [_sample(logits_of, prompt, sampling, rng) for _ in range(answer_count)]

        reply["choices"] = []
        for answer in answers:
            has_ended = answer[-1] in sampling.get("stop_token_ids", ())
            finish_reason = "stop" if has_ended else "length"
            reply["choices"].append({"token_ids": answer, "finish_reason": finish_reason})
        return reply

    def _logits(self, model_name, video_tensors, tokens):
        token_ids = torch.tensor([tokens])
        is_video = token_ids == self._config.video_token_id
        token_types = torch.where(is_video, _VIDEO_TOKEN_TYPE, 0).int()

        output = self._networks[model_name](
            input_ids=token_ids, mm_token_type_ids=token_types, **video_tensors, use_cache=False
        )
        return output.logits[0]

    def _prompt_scores(self, prompt, logits, sampling):
        """Return the fields of a reply that score the prompt's own tokens."""
        start = sampling.get("prompt_logprob_start") or 0
        all_scores = logits if "logits" in self.quirks else logits.log_softmax(-1)
        scores = all_scores[start:-1]

        rows = [None] * (start + 1)
        for distribution, next_token in zip(scores, prompt[start + 1 :], strict=True):
            likeliest = distribution.topk(sampling["prompt_logprobs"]).indices.tolist()
            row = {}
            for token in [next_token, *likeliest]:
                score = -9999.0 if "nan" in self.quirks else distribution[token].item()
                row[str(token)] = {"logprob": score}
            rows.append(row)

        if "shifted" in self.quirks:
            rows = [None, *rows[:-1]]
        fields = {"prompt_logprobs": rows}

        extra_tokens = sampling.get("prompt_logprob_token_ids")
        if extra_tokens:
            if len(extra_tokens) != len(scores) or len(extra_tokens[0]) > 20:
                raise Refusal(400, "prompt_logprob_token_ids has the wrong shape")
            file = io.BytesIO()
            np.save(file, scores.gather(1, torch.tensor(extra_tokens)).numpy())
            fields["prompt_token_id_logprobs"] = base64.b64encode(file.getvalue()).decode()
        return fields

    def _check_encoder_cache(self, video_tokens):
        if video_tokens > self.encoder_cache:
            raise Refusal(
                400, f"The video exceeds the pre-allocated encoder cache size {self.encoder_cache}"
            )


def _pictures(video_url):
    """Return the base64 text of each frame in a video's data URL."""
    return video_url.removeprefix("data:video/jpeg;base64,").split(",")


def _open_picture(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def _pixel_count(video_url):
    pictures = _pictures(video_url)
    width, height = _open_picture(pictures[0]).size
    return len(pictures) * width * height


def _read_video(video_url, options):
    """Return a video's frames and metadata. Unless told otherwise, it takes 32, at one a second."""
    pictures = _pictures(video_url)
    if options.get("num_frames") != -1:
        pictures = pictures[:32]
    frames = np.stack([np.array(_open_picture(picture)) for picture in pictures])

    count = len(frames)
    timing = {"fps": 1, "frames_indices": list(range(count)), "total_num_frames": count} | options
    timing.pop("num_frames", None)
    if len(timing["frames_indices"]) != count or timing["total_num_frames"] < count:
        raise Refusal(400, "frames_indices length must match number of frames sent")
    return frames, VideoMetadata(**timing)


def _sample(logits_of, prompt, sampling, rng):
    """Return the tokens of one answer."""
    temperature = sampling["temperature"] or 1e-4  # as good as greedy

    answer = []
    while len(answer) < sampling["max_tokens"]:
        logits = logits_of(prompt + answer)[-1]
        for token, bias in sampling.get("logit_bias", {}).items():
            logits[int(token)] += bias

        probabilities = (logits / temperature).softmax(-1)
        answer.append(int(probabilities.multinomial(1, generator=rng)))
        if answer[-1] in sampling["stop_token_ids"]:
            break
    return answer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*self._reply(body=None))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        faults = self.server.stand_in.faults
        fault = faults.pop(0) if self.path == GENERATE and faults else None

        if fault == "slow":
            time.sleep(1.5)
        elif isinstance(fault, int):
            self._send(fault, {"error": {"message": "Not now"}})
        else:
            status, reply = self._reply(body)
            if fault == "abort":
                reply = {"choices": [{"token_ids": [], "finish_reason": "abort"}]}
            if fault == "error":
                reply = {"error": {"message": "The engine has died"}}
            self._send(status, reply, cut_short=fault == "cut")

    def log_message(self, *_):
        pass

    def _reply(self, body):
        """Return the status and the JSON that answer a request."""
        authorization = self.headers.get("Authorization")
        try:
            return 200, self.server.stand_in.answer(self.path, body, authorization)
        except Refusal as refusal:
            return refusal.status, {"error": {"message": str(refusal)}}

    def _send(self, status, reply, *, cut_short=False):
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if cut_short else content)


class RealVllm:
    """vLLM itself, started by the command in the variable VLLM, for `make vllm-check`."""

    def __init__(self, folder, *flags):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"

        fixed_flags = (
            f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager "
            "--enable-scale-out --trust-request-mm-kwargs --gpu-memory-utilization 0.2"
        )
        command = [*shlex.split(os.environ["VLLM"]), "serve", folder, *fixed_flags.split(), *flags]
        self._process = subprocess.Popen(command)

        while self._process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            time.sleep(1)
        raise RuntimeError("vLLM did not start.")

    def stop(self):
        self._process.terminate()
        self._process.wait()
