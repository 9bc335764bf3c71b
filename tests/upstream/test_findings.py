import pytest

CONFIG = """
    @dataclass
    class Cache:
        {}: int = 1
    @dataclass
    class Config:
        cache: "Cache | None" = field(default=None)
"""


def test_a_move_has_its_place_its_new_home_and_its_release_and_is_followed(findings):
    plugin = "import os\nfrom vllm.a import run\nrun(1)"
    moved, changed = findings(
        plugin, {"a": "def run(x): ..."}, {"a": "", "b": "def run(x): ..."}, {"b": "def run(x, y): ..."}
    )
    assert (moved.file, moved.line, moved.old, moved.new, moved.release) == (
        "plugin/main.py",
        2,
        "vllm.a.run",
        "vllm.b.run",
        "2.0",
    )
    assert (changed.line, changed.old, changed.new, changed.release) == (
        3,
        "vllm.b.run(x)",
        "vllm.b.run(x, y)",
        "3.0",
    )


@pytest.mark.parametrize(
    ("left_behind", "breaks"),
    [
        ("from vllm.b import Thing", False),
        ("from .b import *", False),
        ("_LAZY = {'Thing': 'vllm.b:Thing'}\ndef __getattr__(name): ...", False),
        ("if TYPE_CHECKING:\n    from vllm.b import Thing\ndef __getattr__(name): ...", False),
        ("Thing, Other = make()", False),
        ("if TYPE_CHECKING:\n    from vllm.b import Thing", True),
        ("_LAZY = {'Other': 'vllm.b:Thing'}\ndef __getattr__(name): ...", True),
    ],
)
def test_re_exports_and_lazy_imports(findings, left_behind, breaks):
    found = findings(
        "from vllm.a import Thing", {"a": "class Thing: ..."}, {"a": left_behind, "b": "class Thing: ..."}
    )
    assert [finding.new for finding in found] == ["vllm.b.Thing"] * breaks


@pytest.mark.parametrize(
    ("plugin", "new"),
    [
        ("CLS = 'vllm.a.Thing'", "vllm.b.Thing"),
        ("CLS = 'vllm.a:Thing'", "vllm.b.Thing"),
        ("import vllm.a", "vllm.b"),
        ("import vllm\ndef f():\n    return vllm.a.Thing", "vllm.b"),
    ],
)
def test_a_module_that_moved_is_found_however_it_is_named(findings, plugin, new):
    assert [
        finding.new for finding in findings(plugin, {"a": "class Thing: ..."}, {"b": "class Thing: ..."})
    ] == [new]


@pytest.mark.parametrize(
    ("call", "signature", "problem"),
    [
        ("1, b=2", "a, c", "it does not take `b`; it needs `c`"),
        ("1, 2", "a", "the call passes too many positional arguments"),
        ("1, 2", "a, c=0, b=0", "the argument for `b` now goes to `c`"),
        ("1, 2", "a, b, *, c", "it needs `c`"),
        ("1, 2", "a, b, c=0", None),
        ("1, b=2", "a, **rest", None),
        ("*args, **kwargs", "a, b, c", None),
    ],
)
def test_calls(findings, call, signature, problem):
    source = "def f({0}): ...\nclass Base:\n    def __init__(self, {0}): ...\n    def go(self, {0}): ..."
    plugin = f"""
        from vllm.a import Base, f
        class Mine(Base):
            def __init__(self, other: Base):
                super().__init__({call})
                self.other = other
            def work(self):
                f({call}), Base({call}), self.go({call}), self.other.go({call})
    """
    found = findings(plugin, {"a": source.format("a, b")}, {"a": source.format(signature)})
    assert [finding.problem for finding in found] == [problem] * 5 * bool(problem)


@pytest.mark.parametrize(
    ("method", "breaking", "review"),
    [
        ("def go(self, size): return 1", "`shape` is in the place of `size`", None),
        ("def go(self, shape, more): return 1", "does not take `more`", None),
        ("def go(self, shape, more=0): return 1", None, "does not take `more`"),
        ("def go(self, shape, more=0): return 1\ndef use(x): x.go(1, more=2)", "does not take `more`", None),
        ("def go(self): return 1", "needs `shape`", None),
        ("def go2(self, shape): return 1", "the method that it overrides is gone; `go2` is new", None),
        (
            "def go(self, shape): return 1\n    @abstractmethod\n    def stop(self): ...",
            "abstract `vllm.a.Base.stop`",
            None,
        ),
        ("def go(self, shape): return 2", None, "has changed"),
        ("def go(self, shape: int):\n        'Now documented.'\n        return 1  # one", None, None),
    ],
)
def test_overrides(findings, method, breaking, review):
    base = "from abc import ABC, abstractmethod\nclass Base(ABC):\n    "
    plugin = "from vllm.a import Base\nclass Mine(Base):\n    def go(self, shape): ..."
    releases = {"a": base + "def go(self, shape): return 1"}, {"a": base + method}
    for grade, wanted in ("breaking", breaking), ("review", review):
        assert [wanted in each.problem for each in findings(plugin, *releases, grade=grade)] == [True] * bool(
            wanted
        )


def test_a_changed_body_comes_with_its_diff(findings):
    (found,) = findings(
        "import vllm.a\nvllm.a.f = print",
        {"a": "def f():\n    return 1"},
        {"a": "def f():\n    return 2"},
        grade="review",
    )
    assert "-    return 1\n+    return 2\n" in found.diff


@pytest.mark.parametrize(
    ("use", "count"),
    [
        ("def f(c: Config):\n    cache = c.cache\n    return cache.block_size", 1),
        ("def f(c: Config):\n    return getattr(c.cache, 'block_size')", 1),
        ("Cache(block_size=2)", 1),
        ("def f(c: Cache):\n    return dataclasses.replace(c, block_size=2)", 1),
        ("def f(c: Cache):\n    return c.block_size if hasattr(c, 'block_size') else 0", 0),
        ("def f(c: Cache):\n    c = other()\n    return c.block_size", 0),
    ],
)
def test_a_renamed_field(findings, use, count):
    found = findings(
        f"from vllm.a import Cache, Config\n{use}",
        {"a": CONFIG.format("block_size")},
        {"a": CONFIG.format("block_sizes")},
    )
    assert ["block_size" in each.name + each.problem for each in found] == [True] * count


@pytest.mark.parametrize(
    "patch", ["Base.go = mine", "setattr(Base, 'go', mine)", "patch.object(Base, 'go', mine)"]
)
@pytest.mark.parametrize(
    ("method", "problem"), [("went(self, x)", "its target is gone"), ("go(self, x, y)", "does not take `y`")]
)
def test_patches(findings, patch, method, problem):
    plugin = f"from vllm.a import Base\ndef mine(self, x): ...\nBase.added = 1\n{patch}"
    (found,) = findings(
        plugin, *({"a": f"class Base:\n    def {each}: ..."} for each in ("go(self, x)", method))
    )
    assert (found.kind, found.line) == ("patch", 4) and problem in found.problem


@pytest.mark.parametrize(
    ("guard", "breaks"),
    [
        ("if vllm_version_is('1.0'):", False),
        ("if not vllm_version_is('1.0'):", True),
        ("if vllm_version_is('1.0') and os.getenv('X'):", False),
        ("if vllm_version_is('1.0') or os.getenv('X'):", True),
        ("if Version(vllm.__version__) < Version('1.5'):", False),
        ("if Version(version('vllm')).release[:2] >= (2, 0):", True),
        ("if vllm.__version__.startswith('1.'):", False),
        ("if IS_OLD:", False),
        ("if Version(torch.__version__) < Version('1.5'):", True),
        ("if TYPE_CHECKING:", False),
        ("with contextlib.suppress(ImportError):", False),
    ],
)
def test_code_behind_a_check_is_judged_where_it_is_reached(findings, guard, breaks):
    helpers = """
        def vllm_version_is(target):
            found = vllm.__version__
            return Version(found) == Version(target)
        IS_OLD = vllm_version_is("1.0")
    """
    plugin = {"helpers": helpers, "main": f"{guard}\n    from vllm.a import old"}
    assert len(findings(plugin, {"a": "old = 1"}, {"a": ""})) == breaks


def test_a_module_that_only_an_old_version_imports(findings):
    plugin = {
        "main": "if vllm.__version__ == '1.0':\n    import plugin.legacy",
        "legacy": "from vllm.a import old",
    }
    assert findings(plugin, {"a": "old = 1"}, {"a": ""}) == []


def test_the_fallback_of_a_try_is_judged_once_it_is_needed(findings):
    plugin = "try:\n    from vllm.a import f\nexcept ImportError:\n    from vllm.b import f\nf()"
    old, moved = {"a": "def f(): ..."}, {"b": "def f(): ..."}
    assert findings(plugin, old, moved) == []
    assert [each.line for each in findings(plugin, old, {"c": "def f(): ..."})] == [4]
    assert [each.line for each in findings(plugin, old, {"b": "def f(x): ..."})] == [5]


def test_what_was_already_broken_is_not_the_upgrades_doing(findings):
    plugin = "from vllm.a import absent, f\nf(1, 2)"
    assert findings(plugin, {"a": "def f(): ..."}, {"a": "def f(): ..."}) == []
