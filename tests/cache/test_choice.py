import shlex

import pytest

from tmask_cache import UserError
from tmask_cache.cache.choice import NotExtracted, cached_layers, choose_cache
from tmask_cache.cache.identity import Identity, layer_name
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.writer import create_cache
from tmask_cache.settings import CacheChoice
from tmask_cache.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def add(workspace, block, backbone="my model", blocks=12):
    encoding = (56, "crop", [0.5] * 3, [0.5] * 3, 1, "float32", "uint8", 16, 8)
    identity = Identity(backbone, backbone, "vit", layer_name(block, 12), *encoding, blocks)
    create_cache(Layout.new(workspace.caches / identity.name, identity))
    return workspace.caches / identity.name


def chosen(workspace, **choice):
    return choose_cache(workspace, CacheChoice(**choice)).path


def test_a_layer_is_chosen_by_number_and_the_last_needs_none(workspace):
    sixth = add(workspace, 6)
    assert chosen(workspace) == sixth
    add(workspace, 8)
    with pytest.raises(UserError, match="Choose one with --layer N"):
        chosen(workspace)
    last = add(workspace, None)
    assert (chosen(workspace), chosen(workspace, layer=12), chosen(workspace, layer=6)) == (last, last, sixth)
    other = add(workspace, 4, "other")
    with pytest.raises(UserError, match="--backbone"):
        chosen(workspace)
    assert (chosen(workspace, layer=4), chosen(workspace, backbone="my model")) == (other, last)
    assert cached_layers(workspace, CacheChoice(backbone="my model")) == [6, 8, 12]


def test_a_missing_layer_names_the_command_that_makes_it(workspace):
    add(workspace, None)
    with pytest.raises(NotExtracted) as raised:
        chosen(workspace, layer=6)
    command = shlex.split(str(raised.value).split("`")[1])
    assert command == ["tmask-cache", "extract", "--backbone", "my model", "--layer", "6"]
    with pytest.raises(UserError, match="has 12 blocks"):
        chosen(workspace, layer=13)


def test_a_cache_without_a_depth_takes_it_from_another_of_the_same_weights(workspace):
    last = add(workspace, None, blocks=None)
    add(workspace, 6, "other")
    assert cached_layers(workspace, CacheChoice()) == [6, None]
    add(workspace, 6)
    assert chosen(workspace, layer=12) == last
