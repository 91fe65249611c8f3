"""Continue a prompt with a trained language model, on the CPU. It needs `pip install transformers`."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import porosx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The old lighthouse keeper")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--tokens", type=int, default=48)
parser.add_argument("--save", metavar="PATH", help="also write the compiled model, for porosx.load")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
call = {
    **tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False),
    "max_new_tokens": args.tokens,
}

compiled = porosx.compile(model)
print(compiled)
compiled.generate(**call, do_sample=True, temperature=0.8, top_p=0.9, streamer=TextStreamer(tokenizer))

results = []
for name, one in (("eager", model), ("porosx", compiled)):
    start = time.perf_counter()
    results.append(one.generate(**call, do_sample=False))
    count = results[-1].shape[1] - call["input_ids"].shape[1]
    print(f"{name:6} {1000 * (time.perf_counter() - start) / count:.1f} ms a token")
print(f"same greedy tokens: {torch.equal(*results)}; engine calls: {compiled.stats.engine_calls}")
if args.save:
    porosx.save(compiled, args.save)
