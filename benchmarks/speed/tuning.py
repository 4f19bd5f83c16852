"""Turning off parts of the tuning that serves only a CPU, or only fp32."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

PARTS = ("layers", "head", "onednn", "blocks", "pages", "bands", "merge")  # merging serves fp32 on any device


@contextmanager
def without(parts: Collection[str]) -> Iterator[None]:
    from pipeline.engine import cpu_tuning
    from pipeline.engine.backbone import Backbone
    from pipeline.engine.decoding.shared import SharedDecoder
    from pipeline.engine.paths import FastPath

    if unknown := set(parts) - set(PARTS):
        raise ValueError(f"{unknown} is not among {PARTS}")
    paths = {"layers": FastPath.CPU_LAYERS, "head": FastPath.CPU_HEAD, "merge": FastPath.MERGED}
    dropped, candidates = {paths[part] for part in parts if part in paths}, Backbone.candidate_paths
    with ExitStack() as patches:
        patches.enter_context(patch.object(Backbone, "candidate_paths", lambda *given: candidates(*given) - dropped))
        if "onednn" in parts:
            patches.enter_context(patch.object(cpu_tuning, "HAS_ONEDNN", False))
        if "blocks" in parts:
            patches.enter_context(patch.object(cpu_tuning, "attention_block", lambda usual, _: usual))
        if "pages" in parts:
            patches.enter_context(patch.object(cpu_tuning, "keeping_pages", nullcontext))
        if "bands" in parts:
            patches.enter_context(patch.object(SharedDecoder, "in_bands", False))
        yield
