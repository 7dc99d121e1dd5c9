"""Decoding with a prediction head, simulated: python -m benchmarks.prediction_head

The model has Qwen3.5-4B's sizes, in int4, with noise for weights. Its head runs in full, and its guess is then replaced
by one that is right with a fixed chance. So the costs are real, and the acceptance is not.

Noise would write every token equally often, and no shortlist suits that. So the model is made to write Wikipedia's
text, and to find other tokens of it plausible. The ids are GPT-2's, doubled: English has about 100,000 of Qwen's.
"""

import argparse
import dataclasses
import json
import random
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import stillshape
from benchmarks import machine, random_models, report
from benchmarks.cache import CACHE, BenchmarkError, built
from benchmarks.models import download
from benchmarks.texts import WIKIPEDIA
from benchmarks.timing import ratio
from stillshape.folder import Manifest, ModelFolder, write_manifest
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.fused import writer
from stillshape.graph_tools.fused.layout import GRAPH_FILE, WEIGHTS_FILE, FusedLayout
from stillshape.graph_tools.weights.encodings import COMPACT, TABLES, Encoding
from stillshape.graph_tools.weights.weights_file import ALIGNMENT
from stillshape.parallel import working_threads
from stillshape.pipelines.drafts.drafter import PromptLookup
from stillshape.resources import usable_cores

_PERIOD, _LAYERS, _HIDDEN = 4, 32, 2560
_CONFIG = random_models.CONFIGS[random_models.QWEN3_5] | {
    **{"hidden_size": _HIDDEN, "intermediate_size": 9216, "num_hidden_layers": _PERIOD},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "linear_num_value_heads": 32},
}
_PROMPT_TOKENS, _PLAUSIBLE_TOKENS = 128, 32
_CHANCES = (0.7, 0.0)


def _write_checkpoint(folder: Path) -> None:
    """The head's layer is a copy of the last."""
    random_models.write_weights(_CONFIG, folder)
    index, last = json.loads((folder / "model.safetensors.index.json").read_text()), f"model.layers.{_PERIOD - 1}."
    stored = load_file(folder / index["weight_map"][f"{last}input_layernorm.weight"])
    head = {name.replace(last, "mtp.layers.0."): each for name, each in stored.items()}
    head["mtp.fc.weight"] = np.resize(stored[f"{last}mlp.up_proj.weight"], (_HIDDEN, 2 * _HIDDEN))
    for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        head[f"mtp.{norm}.weight"] = np.zeros(_HIDDEN, np.float16)
    save_file(head, folder / "mtp.safetensors")
    index["weight_map"] |= dict.fromkeys(head, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


class _UsualRecipe(Recipe):
    """Noise would mislead the measure by which int4 spends its bits. This spends them as real models do."""

    def encoding(self, module: str) -> Encoding:
        if module.startswith("layers.") and self.is_compressed(module):
            return COMPACT[5] if module.endswith("qkv") else TABLES[4]
        return super().encoding(module)


def _write_model(target: Path) -> None:
    """Four layers are converted, and then stored eight times over, which spares most of the conversion."""
    target.mkdir()
    with tempfile.TemporaryDirectory(dir=target.parent) as source, mock.patch.object(writer, "Recipe", _UsualRecipe):
        _write_checkpoint(Path(source))
        with working_threads():
            details = writer.write(Checkpoint(Path(source)), target, "int4", None)
    manifest = Manifest("fused", "int4", target.name, _CONFIG["vocab_size"], 2048, None, [], details)
    layout, weights = FusedLayout.of(ModelFolder(target, manifest)), target / WEIGHTS_FILE
    tensors = dict(layout.tensors)
    with weights.open("r+b") as file:
        for index in range(_PERIOD, _LAYERS):
            for name, stored in layout.tensors.items():
                if name.startswith(prefix := f"layers.{index % _PERIOD}."):
                    file.seek(stored.offset)
                    data = file.read(stored.length)
                    offset = file.seek(-(-file.seek(0, 2) // ALIGNMENT) * ALIGNMENT)
                    file.write(data)
                    tensors[f"layers.{index}.{name.removeprefix(prefix)}"] = dataclasses.replace(stored, offset=offset)
    (target / GRAPH_FILE).unlink()
    layers = layout.architecture.layers * (_LAYERS // _PERIOD)
    details = FusedLayout(dataclasses.replace(layout.architecture, layers=layers), tensors).to_json()
    write_manifest(target, dataclasses.replace(manifest, details=details))


class _Simulated:
    """A pipeline that writes `text`, and whose head is right with this chance."""

    def __init__(self, folder: Path, chance: float) -> None:
        self.pipe = stillshape.TextGenerationPipeline(folder, sequence_length=2048, slots=1, reuse_prefix=False)
        self.text: list[int] = []
        head, draw = self.pipe._loop._running[1].proposer.model, random.Random(0).random
        read, step = head.read, head._engine.step

        def guess(tokens, panels):
            logits = read(tokens, panels)
            for slot, row in logits.items():
                row[self.text[head._going[slot].start + 1] ^ (draw() >= chance)] = row.max() + 30
            return logits

        def write(segments):
            logits, (segment,) = step(segments), segments
            for position, row in enumerate(logits, segment.start + len(segment.token_ids) + 1 - len(logits)):
                row[random.Random(position).choices(self.text, k=_PLAUSIBLE_TOKENS)] = row.max() + 30
                row[self.text[position]] = row.max() + 1
            return logits

        head.read, head._engine.step = guess, write

    def speeds(self, text: list[int], count: int, *, speculate: bool) -> tuple[float, float]:
        """Prefill and decode."""
        self.text, prompt = text, text[:_PROMPT_TOKENS]
        (generation,) = self.pipe(prompt, num_tokens_to_generate=count, speculate=speculate).generations
        if list(generation.token_ids) != text[_PROMPT_TOKENS:][:count]:
            raise BenchmarkError("the model did not write the text")
        return len(prompt) / generation.timings.prompt_seconds, (count - 1) / generation.timings.generation_seconds


def _wikipedia_ids() -> list[int]:
    tokenizer = Tokenizer.from_file(str(download("openai-community/gpt2", ["tokenizer.json"]) / "tokenizer.json"))
    return [2 * token_id for token_id in tokenizer.encode(WIKIPEDIA.read_text(encoding="utf-8")[:200_000]).ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the model")
    parser.add_argument("--tokens", type=int, default=128, help="to generate")
    arguments, rows = parser.parse_args(), []
    folder = built(CACHE / "models" / "random-qwen3.5-4b-int4", _write_model)
    ids = _wikipedia_ids()
    with mock.patch.object(PromptLookup, "draft", return_value=[]):  # so that the gain is the head's alone
        for chance in _CHANCES if arguments.rounds else ():
            model, turns = _Simulated(folder, chance), []
            model.speeds(ids, 24, speculate=True)  # the policy learns what steps cost
            for number in range(arguments.rounds):
                text = ids[1000 * (number + 1) :]
                turns.append([model.speeds(text, arguments.tokens, speculate=each) for each in (False, True)])
            model.pipe.close()
            cells = [
                f"{median(on):.1f} / {median(off):.1f} = {ratio(on, off):.2f} x"
                for off, on in np.array(turns).transpose(2, 1, 0).tolist()
            ]
            rows.append([f"{chance:.0%}", *cells])
    print(machine.conditions(usable_cores(), arguments.rounds))
    print("Simulated tokens a second, with the head and without.\n")
    print(report.table(["Guesses that are right", "Prefill", "Decode"], rows))


if __name__ == "__main__":
    main()
