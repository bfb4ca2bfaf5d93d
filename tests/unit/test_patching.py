"""A patch that fails leaves its module as it was."""

from types import SimpleNamespace

from launch_safe.guards import patching


def test_a_failed_patch_is_undone():
    class Base:
        def inherited(self):
            pass

    class Upstream(Base):
        def own(self):
            pass

        @classmethod
        def load(cls):
            pass

    module, errors = SimpleNamespace(helper="theirs"), []
    before = dict(vars(Upstream))
    with patching.all_or_nothing(errors.append):
        patching.wraps(Upstream, "own")(print)
        patching.wraps(Upstream, "inherited")(print)
        patching.replace(Upstream, "load", classmethod(print))
        patching.replace(module, "helper", "ours")
        assert module.helper == "ours"
        patching.wraps(Upstream, "moved")(print)
    assert [type(error) for error in errors] == [AttributeError]
    assert vars(Upstream) == before and module.helper == "theirs"
