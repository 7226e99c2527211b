import pytest

from slp_lightning.errors import InputError
from slp_lightning.runs.config import flatten, layer, nest, parse_value, shipped_configs
from slp_lightning.runs.parser import RunParser

METHODS = sorted((shipped_configs() / "methods").glob("*.yaml"))


def test_later_layers_win_key_by_key_in_any_spelling():
    standard = {"model": {"class_path": "a.TextTask", "init_args": {"encoder_lr": 1, "decay_biases": True}}}
    config = layer([standard, {"model.encoder_lr": 2}, {"model": {"class_path": "TextTask"}}])
    assert config["model"] == {"class_path": "TextTask", "encoder_lr": 2, "decay_biases": True}


def test_a_new_class_inherits_no_argument():
    config = layer([{"base": {"class_path": "Focal", "gamma": 7}}, {"base": {"class_path": "Other"}}])
    assert config["base"] == {"class_path": "Other"}


@pytest.mark.parametrize("method", METHODS, ids=lambda path: path.stem)
def test_nothing_of_a_recipes_loss_leaks_into_a_method(method):
    recipe = {
        "model.loss": {
            "class_path": "MultiLabelLoss",
            "scale": 9,
            "base": {"class_path": "Focal", "gamma": 7},
        }
    }
    assert layer([recipe, method])["model"]["loss"] == layer([method])["model"]["loss"]


@pytest.mark.parametrize(
    ("benchmark", "mu", "neg_scale", "sampler"),
    [
        ("reuters", 0.9, 2, None),
        ("voc_mlt", 0.3, 5, {"class_path": "ClassAware"}),
        ("coco_mlt", 0.2, 2, {"class_path": "ClassAware"}),
    ],
)
def test_a_method_takes_the_benchmarks_settings(benchmark, mu, neg_scale, sampler):
    config = layer([f"configs/benchmarks/{benchmark}.yaml", "configs/methods/r_bce_focal_ntr.yaml"])
    loss = config["model"]["loss"]
    assert (loss["weighting"]["mu"], loss["perturbation"]["neg_scale"]) == (mu, neg_scale)
    assert config["data"]["sampler"] == sampler


def test_a_preset_option_must_have_an_effect():
    method = "configs/methods/r_bce_slp_v.yaml"
    assert layer([method], {"v": 1})["model"]["loss"]["perturbation"]["v"] == 1
    with pytest.raises(InputError, match="Did you mean 'delta_eps'"):
        layer([method], {"delta_ep": 1})
    with pytest.raises(InputError, match="Did you mean 'neg_scale'"):
        layer([{"preset": {"neg_scal": 1}}])


def test_a_layered_config_can_be_layered_again():
    config = layer([{"preset": {"neg_scale2": 3}, "trainer.max_epochs": "${preset.neg_scale2}"}])
    assert layer([config]) == config and config["trainer"] == {"max_epochs": 3}


def test_plus_appends():
    assert layer([{"trainer.callbacks": ["a"]}, {"trainer": {"callbacks+": ["b"]}}])["trainer"] == {
        "callbacks": ["a", "b"]
    }


def test_nesting_undoes_flattening():
    config = {
        "model": {"class_path": "A", "init_args": {"x": [{"class_path": "B"}]}, "dict_kwargs": {"a.b": 1}}
    }
    assert nest(flatten(config)) == config


def test_numbers_in_scientific_notation_are_numbers(tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 1e-3")
    assert layer(["a.yaml"])["lr"] == 0.001


@pytest.mark.parametrize(
    ("content", "message"),
    [("a: [1", "not valid YAML"), ("just words", "not a config"), ("extends: a.yaml", "extends itself")],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(InputError, match=f"a.yaml.*{message}"):
        layer(["a.yaml"])


def test_an_option_changes_nothing_but_its_own_setting():
    recipe = layer(["configs/benchmarks/voc_mlt.yaml", "configs/methods/r_bce_focal_slp_v.yaml"])
    options = ["--model.encoder.size=64", "--model.loss.perturbation.relax=0", "--data.batch_size=8"]
    changes = {"model.encoder.size": 64, "model.loss.perturbation.relax": 0.0, "data.batch_size": 8}
    config = RunParser("fit", recipe, options).full_config()
    assert config == RunParser("fit", layer([recipe, changes])).full_config()
    assert config["model"]["schedule"]["milestones"] == [5, 7]
    assert RunParser("fit", layer([config])).full_config() == config


@pytest.mark.parametrize(
    "options",
    [
        ["--model.loss.perturbation", "{class_path: SLP, relax: 0, floor: 1e-3}"],
        ["--model.loss.perturbation={class_path: SLP, relax: 0, floor: 1e-3}"],
        ["--model.loss.perturbation", "{class_path: SLP, init_args: {relax: 0, floor: 1e-3}}"],
        [
            "--model.loss",
            "{class_path: MultiLabelLoss, perturbation: {class_path: SLP, relax: 0, floor: 1e-3}}",
        ],
    ],
)
def test_an_option_spells_a_class_as_a_file_does(options):
    slp = RunParser("fit", layer(["configs/text_fast.yaml"]), options).make("model").loss.perturbation
    assert (slp.relax, slp.floor) == (0, 0.001)


def test_a_broken_class_in_an_option_is_refused():
    with pytest.raises(InputError, match="perturbation"):
        RunParser("fit", layer(["configs/text_fast.yaml"]), ["--model.loss.perturbation", "{class_path: SLP"])


@pytest.mark.parametrize("option", ["--model.loss.perturbation null", "--model.loss.perturbation=null"])
def test_an_option_removes_one_part_of_the_loss(option):
    loss = RunParser("fit", layer(["configs/demo.yaml"]), option.split()).make("model").loss
    assert loss.perturbation is None and type(loss.weighting).__name__ == "Rebalanced"


def test_a_class_that_is_given_by_its_name_alone_takes_later_arguments():
    head = layer(["configs/text_fast.yaml", {"model.head": "LinearHead"}, {"model.head.dropout": 0.2}])
    assert head["model"]["head"] == {"class_path": "LinearHead", "dropout": 0.2}
    assert layer([{"max_time": "00:01:00:00"}, {"max_time.hours": 2}])["max_time"] == {"hours": 2}


def test_a_separator_is_not_taken_for_yaml():
    marks = ["|", ">", "#", "~", "-", ":", " / "]
    assert list(map(parse_value, [*marks, "null", "[]", "-1", "a"])) == [*marks, None, [], -1, "a"]
