"""Tiny random embedders and rerankers, as transformers and sentence-transformers save them."""

import json
import random
import string

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.tiny import randomize

SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
WORDS = [*SPECIAL, *string.ascii_letters, *(f"##{letter}" for letter in string.ascii_letters), *".,?"]
POSITIONS = 300  # more than two of the kernels' spans
_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 96}
_DECODER = {"num_key_value_heads": 2, "head_dim": 24}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "max_position_embeddings": POSITIONS + 2},
    "xlm-roberta": {"type_vocab_size": 1, "max_position_embeddings": POSITIONS + 2},
    "mpnet": {"max_position_embeddings": POSITIONS + 2},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 22, "cls_token_id": 0, "sep_token_id": 2},
    "nomic_bert": {},
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 20},
    "gemma3_text": _DECODER
    | {
        "use_bidirectional_attention": True,
        "sliding_window": 18,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
ENCODERS = list(FAMILIES)[:6]


def build_tokenizer(family):
    """A letter is a token, so a text's length is easy to choose."""
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(lowercase=False), decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    has_types = family in ("bert", "nomic_bert")
    frame = processors.BertProcessing if has_types else processors.RobertaProcessing
    tokenizer.post_processor = frame(("[SEP]", 2), ("[CLS]", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=POSITIONS,
        model_input_names=["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        **{f"{token[1:-1].lower()}_token": token for token in SPECIAL},
    )


def save_encoder(folder, family="bert", reranks=False, **changes):
    """With none of sentence-transformers' files."""
    fields = {"vocab_size": len(WORDS), "max_position_embeddings": POSITIONS, **_SIZES, **FAMILIES[family]}
    fields |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "num_labels": 1}
    config = transformers.AutoConfig.for_model(family, **fields | changes)
    kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    randomize(kind.from_config(config)).save_pretrained(folder)
    build_tokenizer(family).save_pretrained(folder)
    return folder


def save_embedder(folder, family="bert", mode="mean", after=(), include_prompt=True, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(save_encoder(folder / "bare", family)))
    pooling = modules.Pooling(_SIZES["hidden_size"], mode, include_prompt)
    SentenceTransformer(modules=[first, pooling, *after], **settings).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def random_texts(lengths, seed=0):
    """Each has so many tokens, and two more around them."""
    chance = random.Random(seed)
    return [
        "".join(chance.choice(string.ascii_letters) + " " * (at % 4 == 3) for at in range(count)) for count in lengths
    ]


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
