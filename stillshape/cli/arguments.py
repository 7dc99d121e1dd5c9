"""Arguments that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

from stillshape.errors import StillshapeError

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id, a model's folder or a GGUF file.")]
Engine = Annotated[str, Option("--engine", help="What runs the model.")]
Precision = Annotated[str | None, Option("--precision", help="int8, int4, int3, int2, float16 or float32.")]
SequenceLength = Annotated[
    int | None, Option("--sequence-length", help="Prompt plus new tokens. Default: the most that fits.")
]
Threads = Annotated[int | None, Option("--threads", help="Default: the cores that this process may use.")]
Slots = Annotated[int | None, Option("--slots", help="Sequences decoded at once. Default: up to 8.")]
DraftModel = Annotated[
    str | None, Option("--draft-model", help="A small model of the same family that guesses ahead. Same text, sooner.")
]
Adapter = Annotated[str | None, Option("--adapter", help="A LoRA adapter's folder or id, merged into the model.")]
Column = Annotated[str | None, Option("--column", help="The column of --input that holds the text.")]
Template = Annotated[str | None, Option("--template", help="Makes the text from columns, as in 'Review: {text}'.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

MaxNewTokens = Annotated[int | None, Option("--max-new-tokens", help="Default: until the text ends, or at most 8,192.")]
Temperature = Annotated[float, Option("--temperature", help="0 is greedy; above 0 samples.")]
TopK = Annotated[int | None, Option("--top-k", help="Sample from this many likeliest tokens.")]
TopP = Annotated[float | None, Option("--top-p", help="Sample from the likeliest tokens of this total probability.")]
MinP = Annotated[float | None, Option("--min-p", help="Drop tokens below this share of the top probability.")]
Seed = Annotated[int | None, Option("--seed", help="Makes sampling repeatable.")]
RepetitionPenalty = Annotated[float | None, Option("--repetition-penalty", help="Above 1 discourages repeats.")]
Stop = Annotated[list[str] | None, Option("--stop", help="End before this text. May be repeated.")]
Stats = Annotated[bool, Option("--stats", help="Report load time and speed on standard error.")]


def sampling_options(temperature: float, **filters: float | None) -> dict[str, Any]:
    if temperature != 0:
        return {"deterministic": False, "sampling_temperature": temperature, **filters}
    if unused := [f"--{name.replace('_', '-')}" for name, value in filters.items() if value is not None]:
        raise StillshapeError(f"{', '.join(unused)} would have no effect on greedy text. Add --temperature to sample.")
    return {}
