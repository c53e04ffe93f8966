"""Hydra takes longer to compose a config than a tiny run takes to train."""

import copy
import functools

import omegaconf.base
import yaml
from hydra._internal.hydra import Hydra


def install():
    get_mode, load, documents = Hydra.get_mode, yaml.load, {}

    def get_mode_if_named(app, name, overrides):
        """It composes the whole config for one key. Were None wrong, Hydra's own assert fails."""
        named = any("hydra.mode" in override for override in overrides)
        return get_mode(app, name, overrides) if named else None

    def load_once(stream, Loader):
        if Loader.__name__ != "OmegaConfLoader" or isinstance(stream, str):
            return load(stream, Loader)
        start = stream.tell()
        if (text := stream.read()) not in documents:
            stream.seek(start)
            documents[text] = load(stream, Loader)
        return copy.deepcopy(documents[text])

    Hydra.get_mode, yaml.load = get_mode_if_named, load_once
    omegaconf.base.parse = functools.cache(omegaconf.base.parse)
