"""An interrupted calibration resumes, and gives the folder that an unbroken one gives."""

import pytest

import stillshape
from stillshape.graph_tools.compression import compressor
from stillshape.pipelines.commands import own_text
from tests.support.tiny import build_model, save_checkpoint


@pytest.fixture
def layers_run(monkeypatch):
    """The layers that were compressed. Its `stop_at` interrupts one."""

    class Run(list):
        stop_at = None

    run, layer = Run(), compressor._Compressing.layer

    def counted(self, index, x):
        if index == run.stop_at:
            run.stop_at = None
            raise KeyboardInterrupt
        run.append(index)
        return layer(self, index, x)

    monkeypatch.setattr(compressor._Compressing, "layer", counted)
    return run


def interrupt(layers_run, layer, *arguments, **options):
    layers_run.stop_at = layer
    with pytest.raises(KeyboardInterrupt):
        stillshape.export(*arguments, **options)
    layers_run.clear()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"sparsity": 0.5}),
        ("gpt2", {"form": "portable"}),
        ("mixtral", {"bits": 9}),
        ("gemma4_text", {}),  # its later layers read the keys of earlier ones
        ("gemma4_text", {"sparsity": "2:4"}),
    ],
    ids=str,
)
def test_only_the_remaining_layers_are_run(tiny, tmp_path, corpus, layers_run, capsys, name, options):
    folder, options = tiny(name).folder, {"calibration": corpus, **options}
    whole = stillshape.export(folder, tmp_path / "whole", **options)
    last = layers_run[-1]
    interrupt(layers_run, last, folder, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists() and "same command resumes" in capsys.readouterr().err
    assert contents(stillshape.export(folder, tmp_path / "out", **options)) == contents(whole)
    assert layers_run == [last] and f"after layer {last} of" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"whole", "out"}


@pytest.mark.parametrize("change", ["text", "bits", "weights", "cut layer", "lost layer", "changed stream"])
def test_work_that_no_longer_holds_is_not_used(tmp_path, corpus, layers_run, change):
    folder, options = save_checkpoint(build_model("llama"), tmp_path / "checkpoint"), {"calibration": corpus}
    interrupt(layers_run, 1, folder, tmp_path / "out", **options)
    saved = {file.stem: file for file in tmp_path.glob(".out.progress/*/*.npz")}
    if change == "text":
        options["calibration"] = tmp_path / "other.txt"
        options["calibration"].write_text(corpus.read_text()[::-1])
    elif change == "bits":
        options["bits"] = 9
    elif change == "weights":
        model = build_model("llama")
        model.model.layers[0].mlp.up_proj.weight.data *= 2
        save_checkpoint(model, folder)
    elif change == "cut layer":
        saved["layer-0"].write_bytes(saved["layer-0"].read_bytes()[:-100])
    elif change == "lost layer":
        saved["layer-0"].unlink()
    else:
        data = saved["streams"].read_bytes()
        saved["streams"].write_bytes(data[:5000] + bytes(100) + data[5100:])
    resumed = stillshape.export(folder, tmp_path / "out", **options)
    assert layers_run == [0, 1]
    assert contents(resumed) == contents(stillshape.export(folder, tmp_path / "whole", **options))
    assert not list(tmp_path.glob(".*"))


def test_a_run_with_other_options_does_not_cost_the_work_so_far(tiny, tmp_path, corpus, layers_run):
    arguments = tiny("llama").folder, tmp_path / "out"
    interrupt(layers_run, 1, *arguments, calibration=corpus)
    interrupt(layers_run, 0, *arguments, calibration=corpus, bits=9)
    stillshape.export(*arguments, calibration=corpus)
    assert layers_run == [1]


def test_the_models_own_text_is_written_once(tiny, tmp_path, layers_run, monkeypatch):
    texts, write = [], own_text.write_own_text

    def writing(*arguments):
        texts.append(write(*arguments))
        layers_run.stop_at = 1
        return texts[-1]

    monkeypatch.setattr(own_text, "write_own_text", writing)
    interrupt(layers_run, None, tiny("llama").folder, tmp_path / "out", calibration="self")
    stillshape.export(tiny("llama").folder, tmp_path / "out", calibration="self")
    assert len(texts) == 1 and layers_run == [1]
