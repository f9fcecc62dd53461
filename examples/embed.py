"""Semantic search with a BERT-style model, in plain NumPy, on worker processes.

The workers share one copy of the weights, and asyncio collects the batches as they finish.

    python examples/embed.py "how do I keep bread fresh" --file notes.txt --model path/to/model
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import float_array as fa

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 8

PASSAGES = """\
Sourdough rises slowly because wild yeast works at a gentler pace than the packaged kind.
A loaf keeps for days in a cloth bag, but goes stale overnight in the fridge.
Rest a steak for a few minutes before slicing, so that the juices stay inside.
Salt the water well before the pasta goes in.
The Moon's gravity pulls the oceans into two bulges, which we see as tides.
Light from the Sun takes about eight minutes to reach us.
Saturn's rings are made almost wholly of ice.
A comet's tail always points away from the Sun.
Write to a temporary file and rename it, and a crash cannot leave half of it behind.
Processes that map the same file read the same pages of RAM, so nothing is duplicated.
A deadlock needs two threads that each hold what the other wants.
An index makes lookups in a database fast, at the price of slower inserts.
Bees tell each other where the flowers are by dancing.
An octopus can squeeze through any gap that is wider than its beak.
Arctic terns fly from pole to pole and back every year.
Cats sleep for most of the day and hunt at dusk.
Compound interest rewards those who start saving early.
Central banks raise rates to slow rising prices.
Spreading money over many companies lowers the risk that one failure ruins you.
A fixed-rate mortgage keeps the monthly payment the same.
Water tomatoes at the root, since wet leaves invite blight.
Prune apple trees in winter, while they are dormant.
Compost turns kitchen scraps into soil within a season.
Mint will take over a bed unless it is kept in a pot.
"""

Weights = dict[str, np.ndarray]


def gelu(x: np.ndarray) -> np.ndarray:
    """Return the GELU of `x`, approximating erf by formula 7.1.26 of Abramowitz and Stegun."""
    z = np.abs(x) * 0.5**0.5
    t = 1 / (1 + 0.3275911 * z)
    series = t * (
        0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    )
    return np.asarray(0.5 * x * (1 + np.copysign(1 - series * np.exp(-z * z), x)))


def embed(w: Weights, config: dict[str, Any], ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Run BERT on rows of token ids, and return a mean-pooled unit vector for each row."""
    batch, length = ids.shape

    def linear(name: str, x: np.ndarray) -> np.ndarray:
        return np.asarray(x @ w[f"{name}.weight"].T + w[f"{name}.bias"])

    def norm(name: str, x: np.ndarray) -> np.ndarray:
        x = x - x.mean(-1, keepdims=True)
        x /= np.sqrt((x * x).mean(-1, keepdims=True) + config["layer_norm_eps"])
        return np.asarray(x * w[f"{name}.weight"] + w[f"{name}.bias"])

    def heads(x: np.ndarray) -> np.ndarray:
        return x.reshape(batch, length, config["num_attention_heads"], -1).swapaxes(1, 2)

    x = w["embeddings.word_embeddings.weight"][ids].astype(np.float32)
    x += w["embeddings.position_embeddings.weight"][:length]
    x += w["embeddings.token_type_embeddings.weight"][0]
    x = norm("embeddings.LayerNorm", x.reshape(batch * length, -1))
    for layer in (f"encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        q, k, v = (
            heads(linear(f"{layer}.attention.self.{n}", x)) for n in ("query", "key", "value")
        )
        scores = np.where(mask[:, None, None], q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5, -np.inf)
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(x.shape)
        x += linear(f"{layer}.attention.output.dense", mixed)
        x = norm(f"{layer}.attention.output.LayerNorm", x)
        x += linear(f"{layer}.output.dense", gelu(linear(f"{layer}.intermediate.dense", x)))
        x = norm(f"{layer}.output.LayerNorm", x)
    pooled = (x.reshape(batch, length, -1) * mask[..., None]).sum(1)
    return np.asarray(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))


class Model:
    def __init__(self, name: str) -> None:
        self.config = json.loads(model_file(name, "config.json").read_bytes())
        if (self.config.get("model_type"), self.config.get("hidden_act")) != ("bert", "gelu"):
            raise ValueError(f"{name} is not a BERT model with GELU, which this example needs.")
        self.tokenizer = Tokenizer.from_file(str(model_file(name, "tokenizer.json")))
        self.tokenizer.enable_truncation(min(256, self.config["max_position_embeddings"]))
        self.tokenizer.enable_padding()
        weights = fa.load(name if os.path.isdir(name) else f"hf://{name}")  # reads only the header
        self.weights = weights.rename(usual_name)

    def start(self, texts: list[str], pool: Executor) -> fa.DeferredFloatArray:
        """Start embedding `texts` on the pool, and return a pending array without blocking."""
        tokens = self.tokenizer.encode_batch(texts)
        ids = np.array([t.ids for t in tokens])
        mask = np.array([t.attention_mask for t in tokens], dtype=bool)
        spec = fa.Spec((len(texts), self.config["hidden_size"]))
        return fa.submit(embed, self.weights, self.config, ids, mask, returns=spec, executor=pool)


def usual_name(name: str) -> str:
    """Convert a tensor name from an older BERT checkpoint to the name that `embed` expects."""
    return name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def model_file(model: str, name: str) -> Path:
    if os.path.isdir(model):
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


async def search(
    model: Model, query: str, passages: list[str], pool: Executor
) -> list[tuple[float, str]]:
    """Return a (similarity to the query, passage) pair for each passage, most similar first."""
    wanted = model.start([query], pool)[0]  # a view of a pending array
    by_length = sorted(passages, key=len)  # so that a batch needs little padding
    batches = [by_length[i : i + BATCH] for i in range(0, len(passages), BATCH)]

    async def score(texts: list[str]) -> list[tuple[float, str]]:
        vectors, target = await asyncio.gather(model.start(texts, pool), wanted)
        return list(zip((vectors.data() @ target.data()).tolist(), texts, strict=True))

    scored = []
    for finished in asyncio.as_completed([score(texts) for texts in batches]):
        scored += await finished
    return sorted(scored, reverse=True)


def report_memory(weights: fa.WeightMap) -> None:
    print(f"\nweights: {weights.nbytes / 2**20:.0f} MiB, shared by all workers")
    for number, worker in enumerate(multiprocessing.active_children(), 1):
        status = Path(f"/proc/{worker.pid}/status")
        if status.exists():
            kib = int(status.read_text().split("RssAnon:")[1].split()[0])
            print(f"worker {number}: {kib / 1024:.0f} MiB private, Python and NumPy included")


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("query", nargs="?", default="How can programs share memory without copies?")
    parser.add_argument("--file", type=Path, help="a UTF-8 text to search, one passage a line")
    parser.add_argument("--model", default=MODEL, help="a model folder, or a name on the hub")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    try:
        text = options.file.read_text("utf-8-sig") if options.file else PASSAGES
        passages = [line.strip() for line in text.splitlines() if line.strip()]
        if not passages:
            raise ValueError(f"{options.file} has no text to search.")
        model = Model(options.model)
    except UnicodeDecodeError:
        sys.exit(f"{options.file} is not UTF-8 text. Save it as UTF-8.")
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the worker processes already use all the cores
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        matches = asyncio.run(search(model, options.query, passages, pool))
        print(f"Best of {len(passages)} passages for {options.query!r}:")
        for similarity, passage in matches[:5]:
            print(f"  {similarity:.2f}  {passage if passage.isprintable() else repr(passage)}")
        report_memory(model.weights)


if __name__ == "__main__":
    main()
