"""Prompt ids and chat ids against transformers, for the set-ups that popular models use."""

import json

import pytest
import transformers

from stillshape import StillshapeError, TextGenerationPipeline
from tests.support.tiny import END_TOKEN, build_tokenizer
from tests.support.tokenizers import sentencepiece_style, with_tokenizer

PROMPTS = ["red", " red  blue\n", "x , y ?", "a🦉終", f"a{END_TOKEN}b", "<s>a</s> b", "<|tag|> a", "\t\tx"]
CHAT = [
    {"role": "system", "content": " Be <brief> & 'kind'. "},
    {"role": "user", "content": "red 🦉"},
    {"role": "assistant", "content": "<think>hm</think>\nblue"},
    {"role": "user", "content": "x , y ?\n"},
]
TEMPLATES = {
    "own start token": "{{ bos_token }}{% for m in messages %}{{ m['content'] | trim }}{{ eos_token }}{% endfor %}",
    "indented blocks": "{% for m in messages %}\n  {% if m.role == 'user' %}\n{{ m.content }}\n"
    "  {% endif %}\n{% endfor %}\n",
    "namespace": "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% set ns.n = ns.n + 1 %}"
    "{{ m.content.split('</think>')[-1].lstrip('\\n') }}{% endfor %}{{ ns.n }}",
    "json and loop controls": "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}"
    "{{ m | tojson }}{{ m | tojson(indent=2) }}{% endfor %}",
    "training marks": "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
    "optional variables": "{% if tools %}T{% endif %}{% if enable_thinking is defined %}E{% endif %}"
    "{{ strftime_now('%Y') if strftime_now is defined }}{{ pad_token }}{{ 'a' if add_generation_prompt }}",
}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def only_vocab_and_merges(folder, **settings):
    build_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer", **settings}))


def tokens_in_side_files(folder):
    only_vocab_and_merges(folder)
    vocabulary = json.loads((folder / "vocab.json").read_text())
    (folder / "added_tokens.json").write_text(json.dumps({"<|tag|>": len(vocabulary), "\t\t": len(vocabulary) + 1}))


def template_in_the_config(folder):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATES["own start token"]}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    (folder / "chat_template.jinja").unlink()


def llama_class(**settings):
    return lambda folder: edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)


SET_UPS = {
    "byte-level": (build_tokenizer, lambda folder: None),
    "sentencepiece-style": (sentencepiece_style, lambda folder: None),
    "vocab and merges": (build_tokenizer, only_vocab_and_merges),
    "vocab and merges, as OPT": (build_tokenizer, lambda folder: only_vocab_and_merges(folder, add_bos_token=True)),
    "prefix space": (build_tokenizer, lambda folder: only_vocab_and_merges(folder, add_prefix_space=True)),
    "side files, as CodeGen": (build_tokenizer, tokens_in_side_files),
    "named templates": (sentencepiece_style, template_in_the_config),
    "Llama's class": (sentencepiece_style, llama_class(add_bos_token=True, add_eos_token=False)),
    "Llama's class, told to add no start": (sentencepiece_style, llama_class(add_bos_token=False)),
    "saved with truncation": (
        build_tokenizer,
        lambda folder: edit(
            folder / "tokenizer.json",
            truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        ),
    ),
}


def both(folder):
    return TextGenerationPipeline(folder, num_threads=1).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_chat(ours, theirs):
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("name", SET_UPS)
def test_ids_equal_transformers(tiny, tmp_path, name):
    build, change = SET_UPS[name]
    change(folder := with_tokenizer(tiny("llama").folder, build(), tmp_path / "model"))
    ours, theirs = both(folder)
    assert [ours.encode(prompt) for prompt in PROMPTS] == [theirs(prompt)["input_ids"] for prompt in PROMPTS]
    assert_same_chat(ours, theirs)


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_as_in_transformers(tiny, tmp_path, name):
    tokenizer = sentencepiece_style(chat_template=TEMPLATES[name])
    assert_same_chat(*both(with_tokenizer(tiny("llama").folder, tokenizer, tmp_path / "model")))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "not valid"),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ cycler.__init__.__globals__.os }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'config.json' %}", "failed"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for more than"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' * 10 ** 12 }}", "too large"),
        ("{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}", "too large"),
    ],
)
def test_a_template_that_cannot_be_used_says_why(tiny, tmp_path, template, message):
    folder = with_tokenizer(tiny("llama").folder, sentencepiece_style(chat_template=template), tmp_path / "model")
    pipe = TextGenerationPipeline(folder, num_threads=1)
    with pytest.raises(StillshapeError, match=message):
        pipe.chat(CHAT)
    assert len(pipe("a", num_tokens_to_generate=2).generations[0].token_ids) == 2
