"""A scheduler that pads each request's last draft with -1, as vLLM's own does under a grammar."""

from vllm.v1.core.sched.scheduler import Scheduler


class Padding(Scheduler):
    def schedule(self, *args, **kwargs):
        output = super().schedule(*args, **kwargs)
        for drafts in output.scheduled_spec_decode_tokens.values():
            drafts[-1] = -1
            print("padded a draft", flush=True)
        return output
