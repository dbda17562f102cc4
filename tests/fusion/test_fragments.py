import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import build
from tensorweld.fusion import fragments
from tensorweld.fusion.custom_ops import inline_fragments
from tensorweld.fusion.patterns import name_patterns
from tensorweld.ir.interpreter import interpret
from tensorweld.ops.custom import CustomOp
from tensorweld.ops.regions import block, lowering_blocks
from tests.ops.composing import graph_of, normal

Role = tw.FusionRole
X = normal(3, 5)
shift = CustomOp("shift", lambda x, by=1: x + by)


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def test_built_in_ops_have_their_roles_from_the_registry():
    def function(x):
        return build.sum(build.concat([build.transpose(x * x, (1, 0))] * 2, 0))

    roles = [tw.fusion_role(node.op) for node in graph_of(function, X).nodes]
    assert roles == [Role.REGION_COMPUTE, Role.TRANSFORM_STEP, Role.BATCH_PLANE, None]
    assert {fragment.role for fragment in tw.fusion_fragments()} == set(Role)


def test_an_op_is_inlined_only_if_a_fragment_matches_its_attributes():
    tw.register_fusion_fragment(
        build.Fragment("small", Role.REGION_COMPUTE, lambda op: op.attrs.get("by") == 2)
    )
    graph = graph_of(lambda x: shift(shift(x, by=2), by=30), X)
    assert op_names(graph) == ["shift", "shift"]
    inlined = tw.run_passes(graph, [inline_fragments])
    assert op_names(inlined) == ["add", "region"]
    assert inlined.nodes[0].made_by == "inline_fragments"
    np.testing.assert_array_equal(interpret(inlined, [X])[0], X + 2 + 30)


def test_ops_inside_ops_and_regions_are_inlined():
    outer = CustomOp("outer", lambda x: shift(x) * x)
    for name in ("outer", "shift"):
        tw.register_fusion_fragment(build.Fragment(name, Role.REGION_COMPUTE))
    with lowering_blocks(tw.FusionPolicy.DIRECT):
        [node] = inline_fragments(graph_of(block(lambda x: outer(x)), X)).nodes
    assert op_names(node.attrs["body"]) == ["add", "mul"]


@pytest.mark.parametrize(
    ("role", "wanted"),
    [
        (Role.TRANSFORM_STEP, ["transform_region", "region_prologue"]),
        (Role.REGION_PROLOGUE, ["region_prologue"]),
        (Role.BATCH_PLANE, ["batch_planes"]),
        (Role.REGION_COMPUTE, []),
    ],
)
def test_a_role_names_the_kernel(role, wanted):
    tw.register_fusion_fragment(build.Fragment("shift", role))
    graph = inline_fragments(graph_of(lambda x: build.exp(shift(x)), X))
    assert name_patterns(graph.nodes) == [*wanted, "elementwise_chain"]


def test_registering_from_many_threads_loses_nothing():
    def register(n):
        tw.register_fusion_fragment(build.Fragment(f"op {n % 200}", Role.BATCH_PLANE))
        return tw.fusion_role(CustomOp(f"op {n % 200}", abs))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(register, range(400))) == {Role.BATCH_PLANE}
    assert sum(x.name.startswith("op ") for x in tw.fusion_fragments()) == 200


def test_entry_points_are_loaded_and_a_broken_one_is_only_a_warning(tmp_path, monkeypatch):
    (tmp_path / "shift_plugin.py").write_text(
        "import tensorweld as tw\n"
        "FRAGMENT = tw.build.Fragment('shift', tw.FusionRole.TRANSFORM_STEP)\n"
    )
    info = tmp_path / "shift_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: shift-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[tensorweld.fusion_fragments]\nbad = shift_plugin:MISSING\ngood = shift_plugin:FRAGMENT\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    fragments._installed.cache_clear()
    try:
        tw.fusion_role(graph_of(build.exp, X).nodes[0])
        assert "shift_plugin" not in sys.modules
        with pytest.warns(UserWarning, match="shift_plugin:MISSING"):
            assert tw.fusion_role(shift) is Role.TRANSFORM_STEP
    finally:
        fragments._installed.cache_clear()


@pytest.mark.parametrize("bad", [object(), build.Fragment, build.Fragment("x", "compute")])
def test_what_is_not_a_fragment_is_refused(bad):
    with pytest.raises(tw.InputError, match="not a fusion fragment"):
        tw.register_fusion_fragment(bad)


def test_a_custom_op_cannot_capture_a_tensor():
    with pytest.raises(tw.ModelError, match="not among its positional operands"):
        graph_of(lambda x, y: CustomOp("leaky", lambda a: a + y)(x), X, X)
