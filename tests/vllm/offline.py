"""Runs vLLM offline with the tap: offline.py PLAN.json, in vLLM's own environment.

The plan has the engine's arguments and a list of recordings. One engine makes them all, since it
takes a minute to start. The first goes where TPGATE_TAP says, and the others beside it. What the
client saw of each is written to NAME.json.
"""

import json
import sys
import time
from pathlib import Path

STARTED = time.monotonic()


def generate(llm, requests):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    prompts = [{"prompt_token_ids": request["prompt"]} for request in requests]
    settings = [SamplingParams(**without_prompt(request)) for request in requests]
    adapters = [it.get("adapter") and LoRARequest(*it["adapter"]) for it in requests]
    outputs = llm.generate(prompts, settings, use_tqdm=False, lora_request=adapters)
    return [
        {
            "prompt": output.prompt_token_ids,
            "tokens": list(output.outputs[0].token_ids),
            "cached": output.num_cached_tokens,
            "logprob": output.outputs[0].cumulative_logprob,
        }
        for output in outputs
    ]


def without_prompt(request):
    return {key: value for key, value in request.items() if key not in ("prompt", "adapter")}


def main(plan_path):
    from vllm import LLM

    plan, home = json.loads(plan_path.read_text()), plan_path.parent
    llm = LLM(**plan["engine"], worker_extension_cls="worker_faults.Faults")
    start_up = time.monotonic() - STARTED
    for index, recording in enumerate(plan["recordings"]):
        if index > 0 or "options" in recording:
            assert llm.reset_prefix_cache()
            folder = recording.get("tapped", True) and str(home / recording["name"])
            llm.collective_rpc("next_recording", args=(folder, recording.get("options", {})))
        if recording.get("gpu_warm_up"):
            llm.collective_rpc("gpu_warm_up")
        if fault := recording.get("fault"):
            llm.collective_rpc("inject", args=tuple(fault))
        began = time.monotonic()
        answers = []
        for batch in recording["batches"]:
            # A batch that is a dictionary is a fault that starts at that point.
            if isinstance(batch, dict):
                llm.collective_rpc("inject", args=tuple(batch["fault"]))
            else:
                answers += generate(llm, batch)
        seen = {"answers": answers, "seconds": time.monotonic() - began, "start_up": start_up}
        seen |= llm.collective_rpc("scheduling")[0]
        seen["processor"] = llm.collective_rpc("processor_time")
        (home / f"{recording['name']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
