"""Records a transformers run with the tap, alone or under torchrun: generate.py MODEL FOLDER."""

import os
import sys

import torch
from tpgate_tap import Tap
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed.configuration_utils import DistributedConfig

source, folder = sys.argv[1:]
plan = DistributedConfig(tp_plan="auto") if "RANK" in os.environ else None
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, distributed_config=plan)
prompt = AutoTokenizer.from_pretrained(source)("The capital of France is", return_tensors="pt")

with Tap(model, folder):
    model.generate(**prompt, max_new_tokens=8, do_sample=False)
