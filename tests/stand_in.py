"""A server on loopback that answers as vLLM 0.35 does, with a real small model in plain transformers."""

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
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import httpx
import numpy as np
import torch
import transformers as hf
from peft import PeftModel
from PIL import Image
from processes import free_port
from safetensors.torch import load, save
from transformers.video_utils import VideoMetadata

from video_opd.models.repairs import repair_chat, repair_time

CHAT, GENERATE = "/v1/chat/completions", "/inference/v1/generate"


class Refusal(Exception):
    """A status and a message."""


class StandIn:
    def __init__(self, folder, *flags):
        """It knows those of vLLM's flags that are named below."""
        self.settings = dict(pairwise(flags))
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        if "--no-mm-device-do-normalize" not in flags:
            images, videos = self.processor.image_processor, self.processor.video_processor
            videos.image_mean, videos.image_std = tuple(images.image_mean), tuple(images.image_std)
        self.network = hf.AutoModelForImageTextToText.from_pretrained(folder).eval()
        repair_time(self.network)
        context = int(self.settings.get("--max-model-len", 32768))
        self.cards = [
            {"id": str(folder), "root": str(folder), "parent": None, "max_model_len": context}
        ]
        self.networks, self.videos, self.encoder_cache = {str(folder): self.network}, {}, 16384
        if "--lora-modules" in self.settings:
            name, path = self.settings["--lora-modules"].split("=")
            self.cards.append(
                {"id": name, "root": path, "parent": str(folder), "max_model_len": None}
            )
            self.networks[name] = PeftModel.from_pretrained(
                deepcopy(self.network), path
            ).merge_and_unload()
        self.flags = {"--enable-scale-out", "--trust-request-mm-kwargs"}
        self.key = None
        self.quirks = set()
        self.faults = []  # for the next requests to GENERATE: a status, "slow", "cut", "abort", or None for no fault
        self.requests, self.port = [], 0
        self._lock = threading.Lock()
        self.start()

    def start(self):
        self._http = ThreadingHTTPServer(
            ("127.0.0.1", self.port), type("Handler", (_Handler,), {"app": self})
        )
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, route, body, authorization):
        self.requests.append((route, body))
        if self.key and authorization != f"Bearer {self.key}":
            raise Refusal(401, f"Unauthorized: {authorization}")
        if route == "/v1/models":
            return {"data": self.cards}
        if route != CHAT and "--enable-scale-out" not in self.flags:
            raise Refusal(403, "Scale-out endpoints are disabled.")
        with self._lock, torch.no_grad():
            return {GENERATE: self._generate, CHAT: self._chat}.get(route, self._render)(body)

    def _chat(self, body):
        video = body["messages"][0]["content"][0]
        name = json.dumps([video["uuid"], body["media_io_kwargs"]])
        if not (video["video_url"] or name in self.videos):
            raise Refusal(400, "Cache miss for video at index 0 but data is not provided.")
        video = video | {"video_url": video["video_url"] or self.videos[name]}
        if self._pixels(video["video_url"]["url"]) > 10**7:
            return self._only_measured(video["video_url"]["url"])
        if self.settings.get("--mm-processor-cache-gb") != "0":
            self.videos[name] = video["video_url"]
        rendered = self._render(
            body | {"messages": [{"content": [video, body["messages"][0]["content"][1]]}]}
        )
        asked = {
            "model": body["model"],
            "return_token_ids": body["return_token_ids"],
            "sampling_params": body,
        }
        return self._generate(rendered | asked)

    def _only_measured(self, url):
        """The probe with the longest video would take seconds, and its reply is not used."""
        self._refuse_if_over(
            self._pixels(url) // 2 // (2 * self.processor.video_processor.patch_size) ** 2
        )
        return {"prompt_token_ids": [self.network.config.video_token_id, 0]}

    def _pixels(self, url):
        pictures = url.split(",")[1:]
        return len(pictures) * np.prod(Image.open(io.BytesIO(base64.b64decode(pictures[0]))).size)

    def _refuse_if_over(self, tokens):
        if tokens > self.encoder_cache:
            raise Refusal(
                400, f"The video exceeds the pre-allocated encoder cache size {self.encoder_cache}"
            )

    def _render(self, body):
        if (
            body.get("media_io_kwargs") or body.get("mm_processor_kwargs")
        ) and "--trust-request-mm-kwargs" not in self.flags:
            raise Refusal(
                400,
                "Start the server with --trust-request-mm-kwargs only when clients are trusted.",
            )
        video, text = body["messages"][0]["content"]
        media = (
            {}
            if "ignores times" in self.quirks
            else body.get("media_io_kwargs", {}).get("video", {})
        )
        pictures = video["video_url"]["url"].removeprefix("data:video/jpeg;base64,").split(",")
        pictures = pictures if media.get("num_frames") == -1 else pictures[:32]
        frames = np.stack(
            [np.array(Image.open(io.BytesIO(base64.b64decode(picture)))) for picture in pictures]
        )
        timing = {
            "fps": 1,
            "frames_indices": list(range(len(frames))),
            "total_num_frames": len(frames),
        }
        timing |= {name: value for name, value in media.items() if name != "num_frames"}
        if not len(timing["frames_indices"]) == len(frames) <= timing["total_num_frames"]:
            raise Refusal(400, "frames_indices length must match number of frames sent")
        turn = {"role": "user", "content": [{"type": "video"}, text]}
        inputs = self.processor(
            text=[
                repair_chat(
                    self.processor,
                    self.processor.apply_chat_template([turn], add_generation_prompt=True),
                )
            ],
            videos=[[frames]],
            video_metadata=[[VideoMetadata(**timing)]],
            do_sample_frames=False,
            return_tensors="pt",
            **body.get("mm_processor_kwargs", {}),
        )
        ids, config = inputs.pop("input_ids")[0].tolist(), self.network.config
        if "outer markers" in self.quirks:
            ids = self._with_outer_markers(ids)
        tensors = {
            name: value
            for name, value in inputs.items()
            if name.startswith(("pixel", "video_grid", "second"))
        }
        name = hashlib.sha256(json.dumps([video, media]).encode()).hexdigest()
        first, last = (at := np.flatnonzero(np.array(ids) == config.video_token_id))[0], at[-1]
        data = {"video": [base64.b64encode(save(tensors)).decode()]}
        places = {"video": [{"offset": int(first), "length": int(last - first + 1)}]}
        return {
            "token_ids": ids,
            "features": {
                "mm_hashes": {"video": [name]},
                "mm_placeholders": places,
                "kwargs_data": data,
            },
        }

    def _with_outer_markers(self, ids):
        """As with transformers before 5.25."""
        config, ids = self.network.config, list(ids)
        ids.insert(ids.index(self.processor.tokenizer.encode("<")[0]), config.vision_start_token_id)
        ids.insert(
            len(ids) - ids[::-1].index(config.vision_end_token_id), config.vision_end_token_id
        )
        return ids

    def _generate(self, body):
        features, asked, ids = (
            body["features"],
            body["sampling_params"],
            torch.tensor([body["token_ids"]]),
        )
        if asked.get("temperature", 1) > 2:
            raise Refusal(400, "temperature must be in [0, 2]")
        if ids.shape[1] + asked["max_tokens"] > self.cards[0]["max_model_len"]:
            raise Refusal(
                400,
                f"This model's maximum context length is {self.cards[0]['max_model_len']} tokens",
            )
        self._refuse_if_over((ids == self.network.config.video_token_id).sum())
        tensors = load(base64.b64decode(features["kwargs_data"]["video"][0]))

        def logits(ids):
            kinds = 2 * (ids == self.network.config.video_token_id).int()
            return self.networks[body["model"]](
                input_ids=ids, mm_token_type_ids=kinds, **tensors, use_cache=False
            ).logits[0]

        reply = {"prompt_token_ids": body["token_ids"] if body.get("return_token_ids") else None}
        if asked.get("prompt_logprobs") is not None:
            return (
                reply
                | {"choices": [{"finish_reason": "length"}]}
                | self._prompt_scores(body["token_ids"], logits(ids), asked)
            )
        rng = torch.Generator().manual_seed(asked.get("seed", 0))

        def write():
            written = []
            while len(written) < asked["max_tokens"] and not set(written) & set(
                asked["stop_token_ids"]
            ):
                scores = logits(torch.tensor([body["token_ids"] + written]))[-1]
                for token, bias in asked.get("logit_bias", {}).items():
                    scores[int(token)] += bias
                written.append(
                    int(
                        (scores / (asked["temperature"] or 1e-4))
                        .softmax(-1)
                        .multinomial(1, generator=rng)
                    )
                )
            return written

        # The one token of a request that only warms the cache is not worth a pass.
        answers = (
            [write() for _ in range(asked.get("n", 1))] if "stop_token_ids" in asked else [[0]]
        )
        return reply | {
            "choices": [{"token_ids": written, "finish_reason": "stop"} for written in answers]
        }

    def _prompt_scores(self, ids, logits, asked):
        scores = logits if "logits" in self.quirks else logits.log_softmax(-1)
        start = asked.get("prompt_logprob_start") or 0
        rows = [None] * (start + 1)
        for row, token in zip(scores[start:-1], ids[start + 1 :], strict=True):
            tokens = [token, *row.topk(asked["prompt_logprobs"]).indices.tolist()]
            rows.append(
                {
                    str(t): {"logprob": -9999.0 if "nan" in self.quirks else row[t].item()}
                    for t in tokens
                }
            )
        reply = {"prompt_logprobs": [None, *rows[:-1]] if "shifted" in self.quirks else rows}
        if chosen := asked.get("prompt_logprob_token_ids"):
            if len(chosen) != len(ids) - 1 - start or len(chosen[0]) > 20:
                raise Refusal(400, "prompt_logprob_token_ids has the wrong shape")
            np.save(file := io.BytesIO(), scores[start:-1].gather(1, torch.tensor(chosen)).numpy())
            reply["prompt_token_id_logprobs"] = base64.b64encode(file.getvalue()).decode()
        return reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        fault = self.app.faults.pop(0) if self.path == GENERATE and self.app.faults else None
        if fault == "slow":
            return time.sleep(1.5)
        try:
            if isinstance(fault, int):
                raise Refusal(fault, "Not now")
            status, reply = 200, self.app.answer(self.path, body, self.headers.get("Authorization"))
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        if fault == "abort":
            reply = {"choices": [{"token_ids": [], "finish_reason": "abort"}]}
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Real:
    """vLLM itself, for `make vllm-check`."""

    def __init__(self, folder, *flags):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        fixed = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager"
        fixed += " --enable-scale-out --trust-request-mm-kwargs --gpu-memory-utilization 0.2"
        self._process = subprocess.Popen(
            [*shlex.split(os.environ["VLLM"]), "serve", folder, *fixed.split(), *flags]
        )
        while self._process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            time.sleep(1)
        raise RuntimeError("vLLM did not start.")

    def stop(self):
        self._process.terminate()
        self._process.wait()
