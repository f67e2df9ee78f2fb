"""Planning from real claims, with no cluster."""

import itertools

import numpy as np
import pytest
from onnx.helper import make_graph, make_node, make_tensor_value_info

from ortcore import errors
from ortcore.graph.flat import weights_of
from ortcore.graph.model import load
from ortcore.planning.preparation import make_context, prepare
from ortcore.planning.selection import requests_from, start
from ortcore.planning.settings import STRICT_ENTRY, Settings
from ortcore.plugin import Claim
from ortcore.testing import make_model
from ortcore_cluster.planning.offers import Host, Outline, make_offer
from ortcore_cluster.planning.planner import Planner
from ortcore_cluster.probe import parse_size
from ortcore_cluster.weights import PARCEL_BYTES, parcels
from tests.core.fakes import Fake, fake
from tests.frontends.cluster.helpers import LAYER_BYTES, NUMPY, WIDTH, layers, mlp

PLENTY = 2**40
ROWS = {"x": (np.float32, ["n", WIDTH])}
Fast, Other = fake(name="Fast"), fake(name="Other")


class Case:
    """A model, the user's providers, and hosts that each have some of those."""

    def __init__(self, model, providers=(), strict=False):
        settings = Settings({STRICT_ENTRY: str(int(strict))})
        self.context = make_context(settings)
        self.graph = prepare(load(model), settings, self.context).graph
        self.requests = requests_from([*providers, *([] if strict else [NUMPY])])
        self.planner = Planner(self.graph, self.context)

    def host(self, name, *has, budget=PLENTY, cpus=1):
        present = [r for r in self.requests if r.kind in has or r.name == NUMPY]
        selection = start(present, strict=True)
        offer = make_offer(Outline.of(self.graph).graph(), selection, self.requests, self.context)
        return Host(name, name, offer, int(budget), cpus)

    def plan(self, *hosts):
        replicas = list(self.planner.replicas(hosts))
        for replica in replicas:
            self.check(replica)
        used = [host for replica in replicas for host in replica.hosts]
        assert len(used) == len(set(used))
        return replicas

    def check(self, replica):
        nodes = sorted(node for stage in replica.stages for node in stage.nodes)
        assert nodes == list(range(len(self.graph)))
        known = {value.name for value in self.graph.inputs}
        for stage in replica.stages:
            assert known >= set(stage.inputs)
            known.update(stage.outputs)
        for number, host in enumerate(replica.hosts):
            assert self.planner.weight_bytes_of(replica.nodes_of(number)) <= host.budget

    def layout(self, replica):
        return [
            (replica.hosts[stage.owner].name, [self.graph[node].name for node in stage.nodes])
            for stage in replica.stages
        ]

    def products(self, replica):
        return [(host, sum(".p" in name for name in names)) for host, names in self.layout(replica)]


def test_a_model_that_fits_is_replicated_whole():
    case = Case(mlp([WIDTH] * 4)[0])
    replicas = case.plan(case.host("a"), case.host("b", cpus=4), case.host("c"))
    assert [case.products(r) for r in replicas] == [[("b", 3)], [("a", 3)], [("c", 3)]]


def test_the_first_replica_is_where_the_first_provider_is():
    case = Case(mlp([WIDTH] * 4)[0], [Fast, Other])
    replicas = case.plan(case.host("plain", cpus=64), case.host("o", Other), case.host("f", Fast))
    assert [case.products(r) for r in replicas] == [[("f", 3)], [("o", 3)], [("plain", 3)]]
    assert replicas[0].rank_sums < replicas[1].rank_sums < replicas[2].rank_sums


def test_each_node_goes_to_the_first_listed_provider_that_any_host_has():
    products = fake(name="Products", ops={"MatMul"})
    case = Case(mlp([WIDTH] * 3)[0], [products, Other])
    (replica,) = case.plan(case.host("p", products), case.host("o", Other))
    assert case.layout(replica) == [("p", ["y.p0"]), ("o", ["y.0"]), ("p", ["y.p1"]), ("o", ["y"])]
    assert "Products" in replica.reasons[0] and "Other" in replica.reasons[1]


def test_no_hop_is_made_only_to_move_data():
    nodes = [
        make_node("Relu", ["x"], ["a"], "first"),
        make_node("Transpose", ["a"], ["b"], "turn"),
        make_node("Relu", ["b"], ["y"], "last"),
    ]
    relu = fake(name="Relu", ops={"Relu"})
    case = Case(make_model(nodes, ROWS), [relu, Other])
    first, _ = case.plan(case.host("r", relu), case.host("o", Other))
    assert case.layout(first) == [("r", ["first", "turn", "last"])]


def test_stages_are_balanced_and_as_few_as_the_budgets_allow():
    case = Case(mlp([WIDTH] * 13)[0])
    (replica,) = case.plan(*(case.host(name, budget=5.5 * LAYER_BYTES) for name in "abcd"))
    assert case.products(replica) == [("a", 4), ("b", 4), ("c", 4)]


def test_a_host_with_more_cpus_gets_more_work():
    case = Case(mlp([WIDTH] * 13)[0])
    hosts = (case.host(n, budget=11 * LAYER_BYTES, cpus=c) for n, c in (("a", 1), ("b", 3)))
    assert case.products(case.plan(*hosts)[0]) == [("b", 9), ("a", 3)]


@pytest.mark.parametrize("narrow", [3, 5])
def test_the_cut_falls_where_few_bytes_cross(narrow):
    widths = [512] * 9
    widths[narrow] = 8
    case = Case(mlp(widths)[0])
    (replica,) = case.plan(*(case.host(name, budget=5.5 * 2**20) for name in "ab"))
    assert [replica.value_bytes[name] for name in replica.stages[0].outputs] == [16 * 8 * 4]


def test_vit_is_cut_between_its_layers_into_equal_thirds(exported):
    case = Case(exported("vit"))
    (replica,) = case.plan(*(case.host(name, budget=150e6) for name in "abc"))
    sizes = [case.planner.weight_bytes_of(stage.nodes) for stage in replica.stages]
    assert sizes == pytest.approx([346e6 / 3] * 3, rel=0.03)
    widest = [max(map(replica.value_bytes.get, stage.outputs)) for stage in replica.stages[:2]]
    assert widest == [16 * 197 * 768 * 4] * 2


def test_spare_hosts_form_further_pipelines():
    case = Case(mlp([WIDTH] * 5)[0])
    replicas = case.plan(*(case.host(str(n), budget=2 * LAYER_BYTES) for n in range(101)))
    assert [len(replica.stages) for replica in replicas] == [2] * 50


def test_what_the_best_host_cannot_hold_goes_to_a_later_provider_and_is_explained():
    case = Case(mlp([WIDTH] * 7)[0], [Fast])
    replica, *_ = case.plan(case.host("plain"), case.host("f", Fast, budget=4 * LAYER_BYTES))
    assert case.products(replica) == [("f", 4), ("plain", 2)]
    assert {refusal.provider for refusal in replica.passed_over} == {"Fast"}


def test_a_full_host_is_not_returned_to_for_nodes_without_weights():
    case = Case(mlp([WIDTH] * 13)[0], [Fast])
    hosts = (case.host(n, *[Fast] * (n == "f"), budget=5 * LAYER_BYTES) for n in "fpq")
    assert [host for host, _ in case.products(case.plan(*hosts)[0])] == ["f", "p", "q"]


def test_a_shared_weight_counts_once_on_a_host():
    nodes = [make_node("MatMul", [a, "w"], [b], b) for a, b in zip("xab", "aby")]
    case = Case(make_model(nodes, ROWS, None, {"w": np.eye(WIDTH, dtype=np.float32)}))
    assert len(case.plan(case.host("a", budget=LAYER_BYTES))[0].stages) == 1


def test_a_large_budget_is_kept_for_the_weight_that_needs_it():
    case = Case(mlp([WIDTH, WIDTH, WIDTH, 4 * WIDTH])[0])
    hosts = case.host("big", budget=4 * LAYER_BYTES), case.host("small", budget=2 * LAYER_BYTES)
    assert case.products(case.plan(*hosts)[0]) == [("small", 2), ("big", 1)]


def test_nodes_that_a_provider_claims_together_stay_together():
    class Pairs(Fake):
        def claim(self, graph, free, context):
            return [Claim(*free[1:5])]

    case = Case(mlp([WIDTH] * 5)[0], [Pairs])
    replica, *_ = case.plan(*(case.host(n, Pairs, budget=3 * LAYER_BYTES) for n in "ab"))
    assert any({*stage.nodes} >= {1, 2, 3, 4} for stage in replica.stages)


@pytest.mark.parametrize("interleaved", [False, True])
def test_branches_do_not_wait_for_each_other(interleaved):
    (left, a, _), (right, b, _) = (layers("stem", name, [WIDTH] * 4) for name in "ab")
    branches = [*itertools.chain(*zip(left, right))] if interleaved else left + right
    stem, join = (
        make_node("Relu", ["x"], ["stem"], "stem"),
        make_node("Add", ["a", "b"], ["y"], "y"),
    )
    case = Case(make_model([stem, *branches, join], ROWS, None, a | b))
    (replica,) = case.plan(*(case.host(name, budget=3 * LAYER_BYTES) for name in "pq"))
    towers = [s for s, (_, n) in zip(replica.stages, case.products(replica)) if n]
    assert [stage.inputs for stage in towers] == [("stem",), ("stem",)]
    assert not any("stem" in stage.outputs for stage in towers)


def test_control_flow_goes_where_its_body_is_served_best():
    def branch(op_type):
        output = make_tensor_value_info(op_type, 1, None)
        return make_graph([make_node(op_type, ["x"], [op_type])], op_type, [], [output])

    node = make_node("If", ["c"], ["y"], "if", then_branch=branch("Abs"), else_branch=branch("Neg"))
    only_abs = fake(name="Abs", ops={"Abs"})
    case = Case(make_model([node], {**ROWS, "c": (bool, [])}), [only_abs])
    assert case.layout(case.plan(case.host("a"), case.host("b", only_abs))[0]) == [("b", ["if"])]


def test_too_little_budget_is_an_error_with_the_sizes():
    case = Case(mlp([WIDTH] * 5)[0])
    with pytest.raises(errors.Fail, match=r"65\.5 kB of .* 40\.0 kB in all: 20\.0 kB on a, 20"):
        case.plan(case.host("a", budget=20_000), case.host("b", budget=20_000))
    with pytest.raises(errors.Fail, match=r"'y\.p0' alone needs 16\.4 kB.* is 10\.0 kB"):
        case.plan(*(case.host(name, budget=10_000) for name in "abcdefgh"))


def test_a_node_that_no_host_takes_is_named_with_each_refusal():
    products = fake(name="Products", ops={"MatMul"})
    case = Case(mlp([WIDTH] * 2)[0], [products], strict=True)
    with pytest.raises(errors.Fail, match=r"(?s)Tanh node 'y'.*Products on a: .*Products on b: "):
        case.plan(case.host("a", products), case.host("b", products))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_get_valid_plans_in_the_users_order(seed):
    rng = np.random.default_rng(seed)
    nodes, values = [], ["x"]
    weights = {f"w{n}": np.ones((WIDTH, WIDTH), np.float32) for n in range(6)}
    for number in range(25):
        op_type = str(rng.choice(["MatMul", "Add", "Relu"]))
        first, second = map(str, rng.choice(values[-4:], 2))
        operands = {"MatMul": [first, f"w{rng.integers(6)}"], "Add": [first, second]}
        nodes.append(
            make_node(op_type, operands.get(op_type, [first]), [f"v{number}"], f"v{number}")
        )
        values.append(f"v{number}")
    taken = set(map(str, rng.choice(values, 10)))
    some = fake(name="Some", node_names=taken)
    case = Case(make_model(nodes, ROWS, values[-3:], weights), [some])
    is_tight = seed % 2
    budget = rng.integers(2, 5) * LAYER_BYTES if is_tight else PLENTY
    hosts = [case.host(n, *[some] * (n == "b"), budget=budget, cpus=1 + (n == "c")) for n in "abcd"]
    replica, *_ = case.plan(*hosts)
    for host, names in case.layout(replica):
        assert is_tight or host == "b" or taken.isdisjoint(names)


def test_an_outline_has_the_shapes_of_large_weights_and_the_values_of_small_ones():
    weights = {"w": np.ones((WIDTH, WIDTH), np.float32), "shape": np.array([-1, 2])}
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Reshape", ["a", "shape"], ["y"])]
    outline = Outline.of(Case(make_model(nodes, ROWS, None, weights)).graph)
    assert list(outline.weights) == ["shape"]
    seen = weights_of(outline.graph())
    assert seen["w"].shape == (WIDTH, WIDTH) and seen["shape"].tolist() == [-1, 2]


def test_parcels_are_bounded_and_cover_each_weight_once():
    weights = {"a": np.zeros(5 * 2**20, np.float32), "none": np.zeros(0), "b": np.zeros(3, np.int8)}
    for parcel in parcels(weights, weights):
        assert sum(weights[name][start:stop].nbytes for name, start, stop in parcel) <= PARCEL_BYTES
        for name, first, stop in parcel:
            weights[name][first:stop] += 1
    assert all((array == 1).all() for array in weights.values())


def test_budgets_are_read_as_people_write_them():
    texts = {"150MB": 150e6, "1.5 gb": 1.5e9, "64MiB": 2**26, "1000": 1000, "2e6": 2e6, "0": 0}
    assert {text: parse_size(text) for text in texts} == texts
    with pytest.raises(errors.InvalidArgument, match="ORTCORE_WEIGHT_BUDGET is 'lots'"):
        parse_size("lots")
