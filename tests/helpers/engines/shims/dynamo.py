"""Dynamo's workers import code for images and video, which needs packages that a text model on a CPU does without."""

import importlib.util
import sys
import types

if importlib.util.find_spec("sglang"):
    sys.modules["sglang.srt.multimodal.processors.qwen_vl"] = None
else:
    resizing = sys.modules["transformers.models.qwen2_vl.image_processing_qwen2_vl"] = types.ModuleType("resizing")
    resizing.smart_resize = None
