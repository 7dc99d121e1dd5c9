"""Prompt ids and chat ids against transformers, for the set-ups that popular models use."""

import json

import pytest
import transformers
from tokenizers import AddedToken, normalizers

from stillshape import StillshapeError, TextGenerationPipeline
from tests.support.tiny import END_TOKEN, build_tokenizer
from tests.support.tokenizers import sentencepiece_style, with_tokenizer

PROMPTS = ["red", " red  blue\n", "x , y ?", "a🦉終", f"a{END_TOKEN}b", "<s>a</s> b", "<|tag|> a", "\t\tx"]
CHAT = [
    {"role": "system", "content": " Be <brief> & 'kind'. "},
    {"role": "user", "content": "red 🦉"},
    {"role": "assistant", "content": "<think>hm</think>\nblue"},
    {"role": "user", "content": "x , y ?\n", "name": None},
    {"role": "assistant", "content": "a", "reasoning": "so", "tool_calls": None},
    {"role": "user", "content": f"<s> a</s><|tag|>b{END_TOKEN}\n<|plain|> <|written|>"},
]
EVERY_MESSAGE = "{% for m in messages %}.{{ m.content }}{% endfor %}"  # a template that drops one is refused
TEMPLATES = {
    "own start token": "{{ bos_token }}{% for m in messages %}{{ m['content'] | trim }}{{ eos_token }}{% endfor %}",
    "indented blocks": "{% for m in messages %}\n  {% if m.role == 'user' %}\n{{ m.content }}\n"
    "  {% endif %}\n{% endfor %}\n",
    "namespace": "a{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% set ns.n = ns.n + 1 %}"
    "{{ m.content.split('</think>')[-1].lstrip('\\n') }}{% endfor %}{{ ns.n }}",
    "json and loop controls": "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}"
    "{{ m | tojson }}{{ m | tojson(indent=2) }}{% endfor %}",
    "training marks": "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
    "optional variables": "{% if tools %}T{% endif %}{% if enable_thinking is defined %}E{% endif %}"
    "{{ strftime_now('%Y') if strftime_now is defined }}{{ pad_token }}{{ 'a' if add_generation_prompt }}",
    "dict and operators": "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ namespace({'a': 3}, self=4).a }}{{ 7 % 4 }}"
    "{{ '%s=%03d' % ('a', 5) ~ [messages[0].role, 1] ~ (1.5 * 2) }}{{ '{:>3}'.format('b') }}{{ ', '.join(['a', 'b']) }}"
    "{% for k, v in {'k': bos_token}.items() if v %}{{ k | center(5) ~ v | indent }}{{ loop.length }}{% endfor %}"
    "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='role') | join('|') | replace('u', 'U') }}",
    "whole messages": "{{ messages | tojson(sort_keys=true, separators=(',', ':')) }}",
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


def llama_2_style():
    """The space is added by a normalizer, after special tokens too."""
    backend = (tokenizer := sentencepiece_style()).backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None
    return tokenizer


def as_mistral(folder):
    llama_class(legacy=False)(folder)
    edit(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])


def sanitizing(**settings):
    def change(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("<|plain|>", "<|written|>")])
        tokenizer.chat_template += "<|written|>a{{ messages[-1].content.split('tag')[0] }}"
        tokenizer.save_pretrained(folder)
        edit(folder / "tokenizer_config.json", sanitize_control_tokens=True, **settings)

    return change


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
    **{
        f"Llama's class, {settings}": (llama_2_style, llama_class(**settings))
        for settings in ({}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False})
    },
    "Llama's class on a byte-level file": (build_tokenizer, llama_class()),
    "Llama's class, for Mistral": (llama_2_style, as_mistral),
    "sanitized": (build_tokenizer, sanitizing()),
    "sanitized, with a start space": (llama_2_style, sanitizing()),
    "sanitized, from a list": (sentencepiece_style, sanitizing(chat_control_tokens=["<|plain|>"])),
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
    theirs.sanitize_control_tokens = True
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
    tokenizer = sentencepiece_style(chat_template=TEMPLATES[name] + EVERY_MESSAGE)
    assert_same_chat(*both(with_tokenizer(tiny("llama").folder, tokenizer, tmp_path / "model")))


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": False, "unk_token": None},
        {"tokenizer_class": "Qwen2TokenizerFast"},
        {"image_token": "on", "pad_token": {"__type": "AddedToken", "content": "es"}},
        {"extra_special_tokens": {"audio_token": "on"}},
        {"additional_special_tokens": ["on"], "model_max_length": 9},
    ],
    ids=str,
)
def test_a_template_has_the_variables_that_transformers_gives_it(tiny, tmp_path, settings):
    names = [*(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "image", "audio", "add_bos")), *settings]
    names += ["tools", "documents", "range", "lipsum", "cycler", "joiner", "raise_exception", "continue_final_message"]
    folder = with_tokenizer(tiny("llama").folder, build_tokenizer(), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shown = (f"{name}={{{{ {name} if {name} is string else {name} is defined }}}} " for name in names)
    (folder / "chat_template.jinja").write_text("".join(shown) + EVERY_MESSAGE)
    ours, theirs = both(folder)
    assert ours.decode(ours.encode_chat(CHAT)) == theirs.apply_chat_template(CHAT, tokenize=False)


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
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ 'a' * 10 ** 12 }}", "too large"),
    ],
)
def test_a_template_that_cannot_be_used_says_why(tiny, tmp_path, template, message):
    folder = with_tokenizer(tiny("llama").folder, sentencepiece_style(chat_template=template), tmp_path / "model")
    pipe = TextGenerationPipeline(folder, num_threads=1)
    with pytest.raises(StillshapeError, match=message):
        pipe.chat(CHAT)
    assert len(pipe("a", num_tokens_to_generate=2).generations[0].token_ids) == 2
