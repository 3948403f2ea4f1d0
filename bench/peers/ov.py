"""OpenVINO GenAI's continuous batching, which matches or beats its stateful pipeline on every workload."""

from functools import cached_property
from typing import Any

import numpy as np
import openvino
import openvino.opset13 as ops
import openvino_genai as genai

from bench.peers.ov_export import exported
from bench.peers.runner import LOOKUP_NGRAM, LOOKUP_TOKENS, Logits, looks_up, score_padded
from gpt2_engine.workloads import Workload

_CACHE_BLOCKS = 160  # of 32 tokens: room for the batch workload, so the cache never grows on the clock
_STEP_TOKENS = 2048  # every workload's prompts fit one step


class OpenVino:
    def __init__(self, model: str, threads: int, weights: str, cache: str | None) -> None:
        """With a `cache` format, arithmetic is f32. Without, OpenVINO picks both (bf16 if it can)."""
        self.folder = exported(model, weights)
        self.properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads}
        if cache:
            self.properties |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": cache}
        self.pipelines: dict[bool, Any] = {}

    def generate(self, workload: Workload, seed: int) -> list[list[int]]:
        lookup = looks_up(workload)
        options: dict[str, Any] = {"max_new_tokens": workload.new_tokens, "ignore_eos": True}
        if workload.top_k:
            options |= {"do_sample": True, "top_k": workload.top_k, "rng_seed": seed}
        if lookup:
            options |= {"num_assistant_tokens": LOOKUP_TOKENS, "max_ngram_size": LOOKUP_NGRAM}
        prompts = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in workload.prompts]
        results = self._pipeline(lookup).generate(prompts, [genai.GenerationConfig(**options)] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    # GenAI does not return logits, so for these two the runtime runs the same file with the same properties.
    def score(self, texts: list[list[int]]) -> list[float]:
        def logprobs(ids: Any) -> Any:
            self._scorer.reset_state()
            return self._scorer.infer(_inputs(ids[:, :-1]) | {"targets": ids[:, 1:, None].copy()})[0][..., 0]

        return score_padded(texts, logprobs)

    def logits(self, ids: list[int]) -> Logits:
        compiled = openvino.Core().compile_model(self.folder / "openvino_model.xml", "CPU", self.properties)
        outputs = compiled.create_infer_request().infer(_inputs(np.array([ids])))
        return np.asarray(outputs["logits"][0], dtype=np.float32)

    @cached_property
    def _scorer(self) -> Any:
        """The model with the softmax in its graph, so that no logits are copied out."""
        core = openvino.Core()
        model = core.read_model(self.folder / "openvino_model.xml")
        targets = ops.parameter([-1, -1, 1], np.int64, name="targets")
        targets.output(0).get_tensor().set_names({"targets"})
        chances = ops.softmax(model.get_results()[0].input_value(0), 2)
        picked = ops.result(ops.log(ops.gather_elements(chances, targets, 2)))
        scorer = openvino.Model([picked], model.get_sinks(), [*model.get_parameters(), targets])
        return core.compile_model(scorer, "CPU", self.properties).create_infer_request()

    def _pipeline(self, lookup: bool) -> Any:
        if lookup not in self.pipelines:
            scheduler = genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False
            scheduler.dynamic_split_fuse = False
            scheduler.max_num_batched_tokens = _STEP_TOKENS
            scheduler.num_kv_blocks = _CACHE_BLOCKS
            properties = self.properties | ({"prompt_lookup": True} if lookup else {})
            self.pipelines[lookup] = genai.ContinuousBatchingPipeline(
                self.folder, scheduler, "CPU", properties
            )
        return self.pipelines[lookup]


def _inputs(ids: Any) -> dict[str, Any]:
    return {
        "input_ids": np.ascontiguousarray(ids),
        "attention_mask": np.ones_like(ids),
        "position_ids": np.indices(ids.shape)[1],
        "beam_idx": np.arange(len(ids), dtype=np.int32),
    }
