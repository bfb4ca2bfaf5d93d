"""Wrapping upstream functions: a patch or a wrapper that does not fit does no harm."""

from types import SimpleNamespace

import pytest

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


def wrapped(wrapper):
    """Returns a module whose `save` has that wrapper, and the list of the guard's complaints."""

    def save(folder, tag="latest"):
        return folder, tag

    module, errors = SimpleNamespace(save=save), []
    with patching.all_or_nothing(errors.append):
        patching.wraps(module, "save")(wrapper)
    return module, errors


def test_a_wrapper_reads_arguments_however_they_are_passed():
    module, _ = wrapped(lambda call: (call[0], call[1], call["folder"], call["tag"]))
    assert module.save("a") == module.save(tag="latest", folder="a") == ("a", "latest") * 2


@pytest.mark.parametrize("parameter", ["directory", 2])
def test_a_call_without_the_wanted_argument_goes_to_upstream(parameter):
    module, errors = wrapped(lambda call: call[parameter])
    assert module.save("a") == ("a", "latest")
    assert [str(error) for error in errors] == ["save takes other arguments"]


def test_the_scripts_own_mistake_gets_upstreams_error():
    module, errors = wrapped(lambda call: call["folder"])
    with pytest.raises(TypeError, match=r"save\(\) missing 1 required"):
        module.save()
    assert not errors


@pytest.mark.parametrize("requirement", ["load", "save(directory)"])
def test_a_patch_does_not_run_without_what_it_requires(requirement):
    with pytest.raises(LookupError, match="there is no"):
        patching.requires("save(folder)", requirement)(pytest.fail)(wrapped(print)[0])
