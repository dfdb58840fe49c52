"""No option drops a repeated value."""

import json

import click
import pytest
from click.testing import CliRunner

from workflow.cli import cli

CONTEXT = click.Context(cli)
SINGLE_VALUED = [
    (name, option.opts)
    for name in cli.list_commands(CONTEXT)
    for option in cli.get_command(CONTEXT, name).params
    if isinstance(option, click.Option) and not (option.is_flag or option.multiple)
]
BOTH = "--only", "zoo/a", "--only", "zoo/d"


@pytest.mark.parametrize(("command", "spellings"), SINGLE_VALUED)
def test_two_values_of_a_single_valued_option_are_an_error(command, spellings):
    result = CliRunner().invoke(cli, [command, spellings[0], "2", "--json", "argument", f"{spellings[-1]}=3"])
    assert (result.exit_code, f"{spellings[-1]} takes one value, got '2', '3'" in result.stderr) == (2, True)


def test_two_sizes_of_one_axis_are_an_error():
    result = CliRunner().invoke(cli, ["compare", __file__, __file__, "--shapes", "batch=1,batch=8"])
    assert (result.exit_code, "gives 'batch' two sizes" in result.stderr) == (2, True)


@pytest.fixture
def site(folder_site, untried):
    """The models a, b and d are published with seed 1, and their sources have seed 2."""
    for seed in (1, 2):
        for name in "abd":
            folder_site.add(f"{name}/model.onnx", seed)
        if seed == 1:
            folder_site.run()
    return folder_site


def assert_seeds(site, **seeds):
    site.assert_serves({f"{name}/model.onnx": seed for name, seed in seeds.items()})


def test_the_same_value_may_be_repeated(site):
    assert site.command("gc", "--keep", "1", "--keep=1").exit_code == 0


def test_only_is_the_union_in_every_command(site):
    jobs = json.loads(site.command("plan", "--json", *BOTH).stdout)["jobs"]
    assert sorted(job["model"] for job in jobs) == ["zoo/a/model.onnx", "zoo/d/model.onnx"]
    site.run(*BOTH)
    assert_seeds(site, a=2, b=1, d=2)
    assert set(site.pulled(*BOTH)) == {"a/model.onnx", "d/model.onnx"}
    assert site.command("rollback", *BOTH).exit_code == 0
    assert_seeds(site, a=1, b=1, d=1)
    assert "Released 2 models" in site.command("release", *BOTH).stdout
    assert site.command("rollback", "--original", *BOTH).exit_code == 0
    assert_seeds(site, a=2, b=1, d=2)


def test_each_glob_goes_back_in_its_own_history(site):
    for seed in (2, 3):
        for name in "ad":
            site.add(f"{name}/model.onnx", seed)
            site.run("--only", f"zoo/{name}")
    for expected in (2, 1):
        assert site.command("rollback", *BOTH).exit_code == 0
        assert_seeds(site, a=expected, b=1, d=expected)


@pytest.mark.parametrize("command", ["run", "plan", "rollback"])
def test_a_glob_that_matches_nothing_is_an_error_beside_one_that_does(site, command):
    manifest = site.publish_originals()
    result = site.command(command, "--only", "zoo/a", "--only", "zoo/typo")
    assert (result.exit_code, "'zoo/typo'" in result.stderr, site.zoo.current()) == (2, True, manifest)
