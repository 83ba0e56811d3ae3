"""Embed a stream of requests as a server would, with GPT-2's tables, and compare with the model's own embeddings.

python examples/continuous_batching.py

Each step packs one new token for every decoding request, then as much of the waiting prompts as fits. On a GPU, every
step replays one CUDA graph. The tokens are random, and stand in for prompts and for what a sampler would choose.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

import tpembed

TOKENS_A_STEP = 32
REQUESTS = 12


@dataclass
class Request:
    tokens: torch.Tensor
    prompt_length: int
    # What the model itself gives its first layer for these tokens.
    expected: torch.Tensor
    seen: int = 0


def new_request(model: transformers.GPT2Model) -> Request:
    prompt_length, reply_length = torch.randint(1, 50, (2,)).tolist()
    tokens = torch.randint(model.config.vocab_size, (prompt_length + reply_length,), device=model.device)
    return Request(tokens, prompt_length, model(tokens[None], output_hidden_states=True).hidden_states[0][0])


def schedule(running: list[Request]) -> list[tuple[Request, int]]:
    """The requests of the next step, each with its number of tokens. Decoding goes first."""
    room, step = TOKENS_A_STEP, []
    for request in sorted(running, key=lambda request: request.seen < request.prompt_length):
        if length := min(max(request.prompt_length - request.seen, 1), room):
            step.append((request, length))
            room -= length
    return step


def captured(function: Callable[[], object]) -> Callable[[], object]:
    # The first call compiles the kernel, which a capture must not do.
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 on the hub, or a folder")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.GPT2Model.from_pretrained(parser.parse_args().model).to(device).eval()
    torch.manual_seed(0)
    waiting = [new_request(model) for _ in range(REQUESTS)]

    embedding = tpembed.RaggedEmbedding.from_modules(model.wte, model.wpe, on_invalid="zeros")
    batch = tpembed.RaggedBatch.from_lengths([], pad_to=TOKENS_A_STEP, device=device)
    ids = torch.full((TOKENS_A_STEP,), -1, device=device)
    out = torch.empty(TOKENS_A_STEP, embedding.embedding_dim, device=device, dtype=model.dtype)

    def launch() -> None:
        embedding(ids, batch, out=out)

    embed = captured(launch) if device == "cuda" else launch
    running: list[Request] = []
    steps = tokens = 0
    while waiting or running:
        if waiting:
            running.append(waiting.pop())
        step = schedule(running)
        new_ids = torch.cat([request.tokens[request.seen :][:length] for request, length in step])
        ids.fill_(-1)[: len(new_ids)] = new_ids
        batch.update([length for _, length in step], [request.seen for request, _ in step])
        embed()

        expected = torch.cat([request.expected[request.seen :][:length] for request, length in step])
        torch.testing.assert_close(out[: len(new_ids)], expected, rtol=0, atol=0)
        for request, length in step:
            request.seen += length
        running = [request for request in running if request.seen < len(request.tokens)]
        steps, tokens = steps + 1, tokens + len(new_ids)
    print(f"{REQUESTS} requests, {tokens} tokens, {steps} steps on {device}: every row equals the model's own")


if __name__ == "__main__":
    main()
