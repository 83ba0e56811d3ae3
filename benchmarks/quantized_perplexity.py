"""A language model's perplexity with each quantized layout as its input table. The output head stays in fp32."""

import argparse
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import tpembed


@torch.no_grad()
def perplexity(model: transformers.PreTrainedModel, windows: torch.Tensor) -> float:
    losses = [model(input_ids=ids, labels=ids).loss.item() for ids in windows.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized_perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own help topics)")
    parser.add_argument("--windows", type=int, default=16, help="spread evenly over the text (default: %(default)s)")
    parser.add_argument("--length", type=int, default=256, help="tokens a window (default: %(default)s)")
    args = parser.parse_args()
    if args.windows < 1 or args.length < 2:
        parser.error("--windows must be at least 1, and --length at least 2")

    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics[name] for name in sorted(topics))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False))
    if len(ids) < args.windows * args.length:
        parser.error(f"the text has {len(ids)} tokens, fewer than --windows times --length")
    windows = ids.unfold(0, args.length, len(ids) // args.windows)[: args.windows]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    weight = model.get_input_embeddings().weight.detach()

    print(f"{args.model}, {windows.numel()} tokens, Python {platform.python_version()}, on {model.device.type}")
    print("| Input table | MiB | Smaller than fp32 by | Perplexity |\n| --- | --- | --- | --- |")
    for layout in ("fp32", "paddle8", "torch8", "torch4"):
        size = weight.nbytes
        if layout != "fp32":
            module = tpembed.QuantizedEmbedding.from_float(weight, layout=layout)
            model.set_input_embeddings(module)
            size = module.table.nbytes
        print(f"| {layout} | {size / 2**20:.1f} | {weight.nbytes / size:.2f}x | {perplexity(model, windows):.3f} |")


if __name__ == "__main__":
    main()
