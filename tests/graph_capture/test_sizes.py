import dataclasses
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_compile.graph_capture.size_planner import Constraints, least_padding, padding, plan

DEFAULT = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]


@settings(max_examples=300)
@given(
    st.dictionaries(st.integers(1, 14), st.integers(1, 1000), min_size=1),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_least_padding_equals_brute_force(traffic, budget, multiple):
    candidates = range(multiple, 14 + multiple, multiple)
    lists = (sizes for count in range(1, budget + 1) for sizes in itertools.combinations(candidates, count))
    best = min(padding(traffic, sizes) for sizes in lists if sizes[-1] >= max(traffic))
    sizes = least_padding(traffic, budget, multiple)
    assert padding(traffic, sizes) == best
    assert len(sizes) <= budget and sizes[-1] >= max(traffic) and set(sizes) <= set(candidates)


def test_padding():
    assert padding({1: 10, 3: 2, 4: 5, 9: 100}, [2, 4]) == 12


def test_sequence_parallelism_gives_sizes_that_divide():
    sizes = [size for size in DEFAULT if size <= 90] + [90]
    result = plan(sizes, sizes, Constraints(max_tokens=2048, max_requests=90, token_multiple=16))
    assert result.mixed == [16, 32, 48, 64, 80, 96] and result.decode == [16, 32, 48, 64, 80]
    assert "16 ranks" in result.reasons[0]


def test_draft_tokens_need_no_divisibility_without_sequence_parallelism():
    result = plan([1, 2, 4, 12], [1, 2, 3, 4], Constraints(max_tokens=256, max_requests=4, query_length=3))
    assert (result.mixed, result.decode, result.reasons, result.warnings) == (
        [1, 2, 4, 12],
        [1, 2, 3, 4],
        [],
        [],
    )


def test_an_uncovered_decode_batch_is_named():
    result = plan(
        DEFAULT, [1, 2, 4, 8, 16, 24], Constraints(max_tokens=2048, max_requests=32, query_length=17)
    )
    assert result.warnings == ["decode batches of 513 to 544 tokens have no graph, and run uncaptured"]


def test_a_graph_limit_below_one_piecewise_size_falls_back_and_says_what_to_change():
    result = plan([4, 8], [4, 8], Constraints(256, 8, graphs_per_mixed_size=81, max_graphs=64))
    assert (result.mixed, result.decode) == ([], [4, 8])
    assert "81 graphs and max_graphs is 64" in result.warnings[0] and "FULL_DECODE_ONLY" in result.warnings[0]


small = st.integers(1, 8)
sizes = st.sets(st.integers(1, 80), min_size=1, max_size=10)


@settings(max_examples=300)
@given(
    sizes,
    sizes,
    st.builds(
        Constraints,
        max_tokens=st.integers(1, 100),
        max_requests=st.integers(1, 50),
        query_length=small,
        token_multiple=small,
        graphs_per_mixed_size=small,
        max_graphs=st.none() | st.integers(1, 40),
        max_bytes=st.none() | st.integers(1, 1000),
        bytes_per_token=st.just(10),
    ),
)
def test_a_plan_is_valid_and_drops_nothing_in_silence(mixed, decode, limits):
    result = plan(mixed, decode, limits)
    for tokens in [*result.mixed, *(requests * limits.query_length for requests in result.decode)]:
        assert 0 < tokens <= limits.max_tokens and tokens % limits.token_multiple == 0
        assert tokens * 10 <= (limits.max_bytes or 10**9)
    assert max(result.decode, default=0) <= limits.max_requests
    assert len(result.mixed) * limits.graphs_per_mixed_size + len(result.decode) <= (
        limits.max_graphs or 10**9
    )
    assert bool(result.reasons) == ((set(result.mixed), set(result.decode)) != (mixed, decode))
    unlimited = plan(mixed, decode, dataclasses.replace(limits, max_graphs=None))
    assert not result.decode or result.decode[-1] == unlimited.decode[-1]
