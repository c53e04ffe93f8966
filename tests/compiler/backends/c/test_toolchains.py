"""The exports of whole models, under each compiler, language, sanitizer and processor."""

import re

import pytest
import torch

from tests.compiler.backends.c.models import MODELS
from tests.compiler.backends.c.running import TOOLCHAINS, WARNINGS, Exports, require

CORTEX_M4 = "-mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    torch.manual_seed(0)
    return Exports(tmp_path_factory.mktemp("c"), {name: build() for name, build in MODELS.items()})


def stated(header, what):
    return int(re.search(rf"{what}: (\d+) bytes", header)[1])


@pytest.mark.parametrize("toolchain", [name for name in TOOLCHAINS if name != "gcc"])
def test_every_model_agrees(exports, toolchain):
    assert {name: exports.check(name, toolchain) for name in MODELS} == dict.fromkeys(MODELS, 0)


def test_a_cortex_m4_build_has_only_constants_and_the_stated_sizes(exports):
    require("arm-none-eabi-gcc")
    for name, stem in exports.stems.items():
        header = exports.header(name)
        size = f"typedef char same[sizeof({stem}_state) == {stated(header, 'State')} ? 1 : -1];"
        (exports.folder / "cortex.c").write_text(f'#include "{stem}.c"\n{size}\n')
        flags = f"-std=c99 -O2 -fstack-usage {CORTEX_M4} {WARNINGS}".split()
        exports.run("arm-none-eabi-gcc", *flags, "-c", "cortex.c")
        symbols = [
            line.split() for line in exports.run("arm-none-eabi-nm", "-S", "cortex.o").splitlines()
        ]
        assert {line[-2] for line in symbols} <= {"T", "t", "r", "U"}, name
        called = {line[-1] for line in symbols if line[-2] == "U"}
        in_math = "(sqrt|exp|tanh|sin|cos|fmod|floor)f?"
        assert all(re.fullmatch(f"mem(cpy|set|move)|__aeabi_.*|{in_math}", x) for x in called), (
            called
        )
        tables = sum(int(line[1], 16) for line in symbols if "_table" in line[-1])
        assert 0.9 * stated(header, "Weights") - 64 <= tables <= stated(header, "Weights"), name
        frames = (exports.folder / "cortex.su").read_text().splitlines()
        assert sum(int(line.split("\t")[1]) for line in frames) <= stated(header, "Stack"), name


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_stated_stack_holds_with_this_processors_vectors(exports, compiler):
    require(compiler)
    for name in ("spotter", "classifier"):
        stem = exports.stems[name]
        exports.run(compiler, "-O3", "-march=native", "-fstack-usage", "-c", f"{stem}.c")
        frames = (exports.folder / f"{stem}.su").read_text().splitlines()
        used = sum(int(line.split("\t")[1]) for line in frames)
        assert used <= stated(exports.header(name), "Stack"), name


def test_only_four_headers_are_included(exports):
    texts = (text(name) for name in MODELS for text in (exports.source, exports.header))
    included = {header for text in texts for header in re.findall(r"#include <(.*)>", text)}
    assert included == {"math.h", "string.h", "stdint.h", "stddef.h"}
