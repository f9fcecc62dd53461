"""Generate text with whichever model a link points to, and reload when the link changes.

    float-array mirror http://trainer:7000 /dev/shm/model &
    python examples/plain_engine.py /dev/shm/model/latest

This stands in for a serving engine that has no plug-in: it uses transformers, and does not import
float-array. It checks each model against the digest that the trainer of rollouts.py recorded.
"""

import os
import struct
import sys
import time
from collections.abc import Mapping
from hashlib import sha256

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer, logging


def digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """Compute the fingerprint that docs/formats.md defines. A real engine has no need for it."""
    total = sha256()
    for name, tensor in sorted(tensors.items()):
        for text in (name.encode(), str(tensor.dtype).removeprefix("torch.").encode()):
            total.update(struct.pack("<Q", len(text)) + text)
        total.update(struct.pack(f"<{tensor.ndim + 1}Q", tensor.ndim, *tensor.shape))
        total.update(sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).digest())
    return total.hexdigest()


def main(link: str) -> None:
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    loaded = None
    while True:
        # Resolve the link once, so that all files come from one version. Compare the inode too,
        # because a folder's name is used again after a rollback.
        folder = os.path.realpath(link)
        try:
            if (found := (folder, os.stat(folder).st_ino)) == loaded:
                time.sleep(0.05)
                continue
            with safe_open(os.path.join(folder, "model.safetensors"), "pt") as file:
                expected = file.metadata()["digest"]
            model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
            tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception:
            if os.path.exists(folder) and folder != os.path.abspath(link):
                raise
            time.sleep(0.05)  # there is no version yet, or this one was pruned while it was loading
            continue
        if not os.path.exists(folder):  # transformers ignores some files that are missing
            continue
        loaded, number = found, os.path.basename(folder)
        if digest(model.state_dict()) != expected:
            sys.exit(f"engine: version {number} is not what the trainer published")
        prompt = tokenizer("A channel is", return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=8, do_sample=True, pad_token_id=0)
        print(f"engine: version {number}, same digest: {tokenizer.decode(ids[0])!r}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
