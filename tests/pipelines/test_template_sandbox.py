"""A downloaded chat template cannot take much time or memory, or reach anything but its messages."""

import tracemalloc

import pytest

from stillshape import StillshapeError
from stillshape.pipelines.chat import template as sandbox
from stillshape.pipelines.chat.request import read_messages
from stillshape.pipelines.chat.template import ChatTemplate

BIG = "{% set big = 'a\n' * 500000 %}"


def repeated(step, start="'a'"):
    return f"{{% set n = namespace(v={start}) %}}{{% for _ in range(99) %}}{{% set n.v = {step} %}}{{% endfor %}}"


TOO_LARGE = [
    *map(repeated, ["n.v + n.v", "n.v ~ n.v", "n.v * 2", "[n.v, n.v]", "(n.v, n.v)", "{1: n.v, 2: n.v}"]),
    *map(repeated, ["dict(a=n.v, b=n.v)", "dict.fromkeys('ab', n.v)", "'%s%s' % (n.v, n.v)", "'{0}{0}'.format(n.v)"]),
    *map(repeated, ["n.v | replace('a', 'aa')", "n.v.replace('a', 'aa')", "n.v.join('abc')", "'abc' | join(n.v)"]),
    repeated("n.v + n.v", "[1]"),
    repeated("n.v * n.v", "3"),
    "{% set n = namespace(v='a') %}{% for _ in range(99) %}{% set n.v %}{{ n.v }}{{ n.v }}{% endset %}{% endfor %}",
    *(f"{{{{ 'a'.{method}(10 ** 9) }}}}" for method in ("center", "ljust", "rjust", "zfill")),
    *(f"{{{{ 'a' | {name}(10 ** 9) | list }}}}" for name in ("center", "indent", "slice")),
    "{{ [1] | batch(10 ** 9, 0) | list }}",
    "{{ ['a'] | map('center', 10 ** 9) | list }}",
    "{{ [[1]] | tojson(indent=10 ** 9) }}",
    "{{ '%1000000000s' % 'a' }}",
    "{{ '%*s' % (10 ** 9, 'a') }}",
    "{{ '{:{}}'.format('a', 10 ** 9) }}",
    "{{ '%1000000000s' | format('a') }}",
    "{{ '\t'.expandtabs(10 ** 9) }}",
    "{{ (1).to_bytes(10 ** 9, 'big') }}",
    "{{ lipsum(10 ** 9) }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ range(99999) | batch(1) | sum(start=[]) }}",
    BIG + "{{ range(9999) | join(big) }}",
    BIG + "{{ big | indent(big) }}",
    BIG + "{{ [big] * 9999 }}",
    BIG + "{{ big.translate({97: big}) }}",
    BIG + "{% for i in range(9999) %}{{ big ~ i }}{% endfor %}",
    BIG + "{% set n = namespace(v=[]) %}{% for i in range(9999) %}{% set n.v = n.v + [big ~ i] %}{% endfor %}",
    BIG
    + "{% set n = namespace(v=0) %}{% for i in range(9999) %}{% set n.v = namespace(a=n.v, b=big ~ i) %}{% endfor %}",
]


def render(source):
    return ChatTemplate(source, {}).render(read_messages([{"role": "user", "content": "Hi"}]), {})


@pytest.mark.slow
@pytest.mark.parametrize("source", TOO_LARGE)
def test_no_operation_makes_a_huge_value(source, monkeypatch):
    monkeypatch.setattr(sandbox, "_MOST_SECONDS", 600)
    monkeypatch.setattr(sandbox, "_MOST_CHARACTERS", 1 << 21)
    tracemalloc.start()
    try:
        with pytest.raises(StillshapeError, match="too large"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        BIG + "{% for a in big %}{% for b in big if false %}{% endfor %}{% endfor %}",
        "{% macro fork(n) %}{% if n %}{% set _ = fork(n - 1) %}{% set _ = fork(n - 1) %}{% endif %}{% endmacro %}"
        "{{ fork(60) }}",
    ],
)
def test_every_way_to_repeat_meets_the_deadline(source, monkeypatch):
    monkeypatch.setattr(sandbox, "_MOST_SECONDS", 0.05)
    with pytest.raises(StillshapeError, match="ran for more than"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ dict.clear(messages[0]) }}",
        "{{ dict.mro() }}",
        "{{ dict.__call__.__globals__.keys() }}",
        "{{ namespace(__class__=1) }}",
        "{% set n = namespace() %}{% set n._private = 1 %}",
        "{{ messages[0].extra.clear() }}",
    ],
)
def test_a_template_changes_nothing_and_sees_no_object_of_the_callers(source):
    class Extra:
        def clear(self):
            pytest.fail("the template reached the caller's object")

    messages = read_messages([{"role": "user", "content": "Hi", "extra": Extra()}])
    with pytest.raises(StillshapeError, match="failed on these messages"):
        ChatTemplate(source, {}).render(messages, {})
    assert messages[0]["content"] == "Hi"


def test_the_longest_chat_that_the_server_takes_may_be_built_up_piece_by_piece():
    source = (
        "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}{% set n.seen = n.seen + [m] %}"
        "{% set n.text = n.text ~ m.content.replace('a', 'b') | trim %}{% endfor %}"
        "{{ n.text }}{{ n.seen | tojson(indent=2) }}"
    )
    messages = read_messages([{"role": "user", "content": "a" * 5000}] * 400)
    assert ChatTemplate(source, {}).render(messages, {}).startswith("b" * 2_000_000 + "[")
