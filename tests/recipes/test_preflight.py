from unittest.mock import Mock

import pytest

from drpipe.errors import InputError
from drpipe.jobs.preflight import check_backbones
from drpipe.networks import backbones
from drpipe.recipes.loading import load_recipe


def test_an_unchanged_builtin_backbone_is_not_built(monkeypatch):
    monkeypatch.setattr(backbones, "load_backbone", load_backbone := Mock())
    recipe = load_recipe("fast", ["search.folds=3"])
    check_backbones(recipe, builtin=load_recipe("fast"))
    load_backbone.assert_not_called()
    check_backbones(recipe)
    load_backbone.assert_called_once()


def test_a_changed_backbone_is_checked():
    recipe = load_recipe("fast", ["features.mobilenet.stages=[99]"])
    with pytest.raises(InputError, match="stages"):
        check_backbones(recipe, builtin=load_recipe("fast"))
